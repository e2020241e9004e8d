# shellcheck shell=bash
# Building Burn's GPU back ends, and running CUDA with no GPU. Source lib.sh first.

# One build serves every back end that CI runs. The second differs only in Burn's own upper crates:
# it has no fusion, and has autotuning, without which the cpu back end cannot multiply matrices.
# shellcheck disable=SC2034
GPU_BUILD=(--workspace --locked --features "cuda,burn-ddp/cpu,wgpu")
# shellcheck disable=SC2034
UNFUSED_BUILD=(--workspace --locked --features "burn-ddp/cuda,burn-ddp/cpu,burn-ddp/wgpu,autotune")

# use_llvm: after it, CubeCL links conda-forge's LLVM and downloads none.
use_llvm() {
  apt_install g++ zlib1g-dev libxml2-dev libzstd1
  local llvm bundle=$TOOLS/xdg/tracel/tracel-llvm-23.1.0-4
  llvm=$(conda_env llvm llvmdev=22.1.2)
  # CubeCL's bundler asks for 23.1, and takes any folder of that name with this mark in it.
  if [ ! -f "$bundle/.tracel-llvm-installed" ]; then
    rm -rf "$bundle"
    mkdir -p "$bundle"/{bin,lib,include}
    # A copy, because it finds the rest from its own place.
    cp "$llvm/bin/llvm-config" "$bundle/bin"
    cp -al "$llvm"/include/{llvm,llvm-c} "$bundle/include"
    # Only these, to keep conda's C++ library out.
    cp -al "$llvm"/lib/libLLVM*.a "$bundle/lib"
    ln -s "$(g++ -print-file-name=libzstd.so.1)" "$bundle/lib/libzstd.so"
    touch "$bundle/.tracel-llvm-installed"
  fi
  export XDG_DATA_HOME=$TOOLS/xdg
  unset DOCS_RS
}

# toolkit: prints a folder with NVIDIA's ptxas and libdevice. It is for a program's CUDA_PATH, and
# never for cargo's, where a change would compile most of CubeCL again.
toolkit() {
  local folder
  folder=$(wheels nvidia-nvcc 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*') || return
  echo "$folder/nvidia/cu13"
}

# run_on_toolkit: after it, the programs that cargo runs find the toolkit.
run_on_toolkit() {
  CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="env CUDA_PATH=$(toolkit)"
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER
}

# use_doubles FOLDER: after it, programs find the doubles as the CUDA driver and as NCCL, and end at
# the first breach of a rule. The doubles must be built, and keep their files in FOLDER.
use_doubles() {
  mkdir -p "$1/doubles"
  cp "$CARGO_TARGET_DIR/debug/deps/libnccl_double.so" "$1/doubles/libcuda.so"
  ln -sf libcuda.so "$1/doubles/libnccl.so.2"
  export LD_LIBRARY_PATH=$1/doubles TMPDIR=$1 NCCL_DOUBLE_GPUS=4 NCCL_DOUBLE_STRICT=1
}

# new_cuda_project FOLDER: makes a user's project around the custom_loop example, with no lock file.
new_cuda_project() {
  cargo new --quiet --vcs none "$1"
  cp "$ROOT/examples/custom_loop.rs" "$1/src/main.rs"
  cargo add --quiet --manifest-path "$1/Cargo.toml" burn@0.22.1 --features cuda
  cargo add --quiet --manifest-path "$1/Cargo.toml" --path "$ROOT/burn-ddp" --features cuda
}

# few_images FOLDER: fills it with the first of the example's images, for its `--data`.
few_images() {
  mkdir -p "$1"
  local file
  for file in "$ROOT"/examples/train/data/*-ubyte.gz; do
    python3 - "$file" "$1/$(basename "$file" .gz)" <<'PYTHON'
import gzip, sys
count, data = 192, gzip.open(sys.argv[1]).read()
header, item = (16, 28 * 28) if data[3] == 3 else (8, 1)
open(sys.argv[2], "wb").write(data[:4] + count.to_bytes(4, "big") + data[8 : header + count * item])
PYTHON
  done
}

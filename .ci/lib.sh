# shellcheck shell=bash
# Functions shared by the CI scripts. Each installer is quick when its tool is already there.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=${BURN_DDP_CI_TOOLS:-$HOME/.cache/burn-ddp-ci}
# Outside the checkout, so that compiled dependencies serve the next run too.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$TOOLS/target}")
# Nothing here is compiled twice with small changes, so incremental data would only cost time.
export ROOT TOOLS CARGO_TARGET_DIR CARGO_INCREMENTAL=0
# The same in every build, since they share cudarc.
export CUDARC_CUDA_VERSION=13000
mkdir -p "$TOOLS"

# step TEXT: announces a check.
step() {
  printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2
}

# fail TEXT: ends the script with a message.
fail() {
  printf 'FAILED: %s\n' "$*" >&2
  exit 1
}

# apt_install PACKAGE...: installs the Debian packages that are missing.
apt_install() {
  local package missing=()
  for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  (
    # `apt-get update` does not wait for its lock, so scripts that run side by side take turns.
    flock 9
    apt-get -qq -o DPkg::Lock::Timeout=600 update &&
      DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 \
        install -y --no-install-recommends "${missing[@]}" >/dev/null
  ) 9>"$TOOLS/apt.lock" >&2
}

# conda_env NAME SPEC...: makes an environment from conda-forge and prints its folder.
conda_env() {
  local prefix=$TOOLS/$1
  shift
  (
    flock 9
    [ "$(cat "$prefix/.specs" 2>/dev/null)" != "$*" ] || exit 0
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" &&
      echo "$*" >"$prefix/.specs"
  ) 9>"$prefix.lock" >&2 || return
  echo "$prefix"
}

# wheels NAME PACKAGE...: unpacks packages from PyPI and prints their folder.
wheels() {
  local folder=$TOOLS/$1
  shift
  if [ "$(cat "$folder/.specs" 2>/dev/null)" != "$*" ]; then
    apt_install python3-pip &&
      python3 -m pip install --quiet --no-deps --upgrade --target "$folder" "$@" >&2 || return
    echo "$*" >"$folder/.specs"
  fi
  echo "$folder"
}

# pytorch_bin: installs PyTorch and prints the folder that holds its `python` and `torchrun`.
pytorch_bin() {
  local prefix
  prefix=$(conda_env pytorch pytorch-cpu numpy) || return
  echo "$prefix/bin"
}

# shared_digest RANKS LOG...: checks that each of RANKS ranks printed one result line, all with the
# same weights, and prints their digest.
shared_digest() {
  local ranks=$1 results expected digest rank
  shift
  results=$(sed -nE 's|.*(rank [0-9]+/[0-9]+) .*(weights=[0-9a-f]+).*|\1 \2|p' "$@" | sort -V)
  digest=${results##*=}
  expected=$(for ((rank = 0; rank < ranks; rank++)); do echo "rank $rank/$ranks weights=$digest"; done)
  if [ "$results" != "$expected" ]; then
    tail -n 20 "$@" >&2
    fail "expected equal weights from $ranks ranks, but got: ${results:-nothing}"
  fi
  echo "$digest"
}

# passes COUNT COMMAND...: runs `cargo test` with a filter, and fails if it matched too few tests.
passes() {
  local least=$1 passed
  shift
  passed=$("$@" | tee >(cat >&2) | awk '/^test result: ok/ { sum += $4 } END { print sum + 0 }') || return
  [ "$passed" -ge "$least" ] || fail "only $passed of at least $least tests ran: $*"
}

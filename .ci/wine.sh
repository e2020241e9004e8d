# shellcheck shell=bash
# Cross-compiling for Windows and running the result under Wine. Source lib.sh first.

WINDOWS=x86_64-pc-windows-gnu
# Debian's Wine has no preloader, so a heap at a random address can cover a page that Wine needs
# at a fixed one, and the process then fails to start.
WINE=(setarch --addr-no-randomize /usr/lib/wine/wine64)
WINESERVER=/usr/lib/wine/wineserver

# use_windows: after it, `cargo test --target $WINDOWS` builds for Windows and runs under Wine.
use_windows() {
  apt_install wine wine64 gcc-mingw-w64-x86-64-win32
  export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=${WINE[*]}
  export WINEPREFIX=$TOOLS/wine WINEDEBUG=-all
  # No prompts to install .NET or a browser, and no debugger that waits after a crash.
  export WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe='
  if [ ! -d "$(rustc --print target-libdir --target $WINDOWS)" ]; then
    local sysroot=$TOOLS/windows-std
    build_windows_std "$sysroot"
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS=--sysroot=$sysroot
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTDOCFLAGS=--sysroot=$sysroot
    # Either would replace the flags above.
    unset RUSTFLAGS RUSTDOCFLAGS
  fi
  make_wine_prefix
}

# Builds the standard library from source, for machines on which rustup cannot add a target.
build_windows_std() {
  local sysroot=$1 version sources library=$1/lib/rustlib/$WINDOWS/lib
  version=$(rustc --version)
  [ "$(cat "$sysroot/version" 2>/dev/null)" != "$version" ] || return 0
  sources=$(conda_env rust-src "rust-src=$(cut -d' ' -f2 <<<"$version")")/lib/rustlib/src/rust/library
  rm -rf "$sysroot"
  mkdir -p "$library"
  (
    export RUSTC_BOOTSTRAP=1
    export RUSTFLAGS="--sysroot=$sysroot --cap-lints=allow -Zforce-unstable-if-unmarked -Cembed-bitcode=yes"
    cd "$sysroot" || exit
    rustc --target $WINDOWS -O --emit=obj "$sources/rtstartup/rsbegin.rs" -o "$library/rsbegin.o"
    rustc --target $WINDOWS -O --emit=obj "$sources/rtstartup/rsend.rs" -o "$library/rsend.o"
    cargo build --quiet --release --locked --features backtrace --target $WINDOWS \
      --manifest-path "$sources/sysroot/Cargo.toml" --target-dir build
    find build/$WINDOWS/release/deps \( -name '*.rlib' -o -name '*.rmeta' \) -exec mv -t "$library" {} +
    rm -r build
  )
  echo "$version" >"$sysroot/version"
}

# Rust's standard library imports ProcessPrng from a DLL that Wine 8 lacks, so the prefix gets one.
make_wine_prefix() {
  local dll=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
  [ ! -f "$dll" ] || return 0
  "${WINE[@]}" wineboot --init
  $WINESERVER --wait
  x86_64-w64-mingw32-gcc -shared -o "$dll" -x c - -lbcrypt <<'C'
#include <windows.h>
#include <bcrypt.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) {
    return count <= MAXLONG && BCryptGenRandom(NULL, bytes, count, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
C
}

# shellcheck shell=bash
# Building the release, or parts of it, beside today's tree. Source lib.sh first.

RELEASE=2c1fc9ad6543efbdd084b031331249d977b892b7

git -C "$ROOT" cat-file -e "$RELEASE^{commit}" ||
  fail "this clone lacks the release's commit, $RELEASE." \
    "Run 'git fetch --unshallow', or in GitHub Actions check out with 'fetch-depth: 0'."

# unpack_release FOLDER: puts the release's tree there.
unpack_release() {
  mkdir -p "$1"
  git -C "$ROOT" archive "$RELEASE" | tar -C "$1" -x
}

# scratch_folder: prints a new folder, on the file system of what is compiled.
scratch_folder() {
  mkdir -p "$CARGO_TARGET_DIR"
  mktemp -d -p "$CARGO_TARGET_DIR" scratch.XXXXXX
}

# own_target TREE: gives a tree its own TREE/target, with our dependencies compiled and none of the
# workspace. In a shared one, cargo would take one tree's crates for the other's.
own_target() {
  local from=$CARGO_TARGET_DIR/debug to=$1/target/debug
  mkdir -p "$to/deps"
  # Cargo rewrites these in place, so they cannot be links.
  cp -a "$from"/{.fingerprint,build} "$to"
  find "$from/deps" -maxdepth 1 -name 'lib*' -exec cp -al -t "$to/deps" {} +
  cargo clean --quiet --workspace --profile=dev --manifest-path "$ROOT/Cargo.toml" --target-dir "$1/target"
}

# packages TREE FILTER: applies a jq filter to each of the tree's packages.
packages() {
  cargo metadata --no-deps --format-version 1 --manifest-path "$1/Cargo.toml" | jq -r ".packages[] | $2"
}

#!/usr/bin/env bash
# For other scripts to source. Sets `root` to the checkout, and HOTFIX to the absolute path of a hotfix: the one that
# it names already, or else a release build.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${HOTFIX:-} ]]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$root/target"
    HOTFIX=$root/target/release/hotfix
fi
HOTFIX=$(realpath "$(command -v "$HOTFIX")")

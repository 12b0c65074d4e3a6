#!/usr/bin/env bash
# Builds the last release from this repository's history, into target/released.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=c7a364a
folder=target/released
[[ $(cat $folder/.commit 2>/dev/null) != "$commit" ]] || exit 0

# In our own target folder, cargo would take our crates for the release's.
cargo install --quiet --force --debug --locked --git "file://$PWD" --rev $commit --root $folder --target-dir $folder/build paceline
git show $commit:proto/paceline/v1/coordinator.proto >$folder/coordinator.proto
echo $commit >$folder/.commit

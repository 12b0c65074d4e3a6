#!/usr/bin/env bash
# Builds the last release from this repository's history, into target/released.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=c7a364a
folder=target/released
[[ $(cat $folder/.commit 2>/dev/null) != "$commit" ]] || exit 0

# A debug build in our own target folder finds many of its dependencies compiled.
cargo install --quiet --force --debug --locked --git "file://$PWD" --rev $commit --root $folder --target-dir target paceline
git show $commit:proto/paceline/v1/coordinator.proto >$folder/coordinator.proto
echo $commit >$folder/.commit

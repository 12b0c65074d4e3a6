#!/usr/bin/env bash
# Installs the wheel, and the last commit by `cargo install --git`, and trains with each outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$repository/examples/pytorch/train.py" .

python3 -m venv wheel
wheel/bin/pip install --quiet --disable-pip-version-check --no-index --find-links "$repository/target/wheels" paceline
# A debug build finds its dependencies compiled, and leaves the tests' programs where they are.
CARGO_BUILD_BUILD_DIR=$repository/target cargo install --quiet --debug --locked --git "file://$repository" \
  --root cargo --target-dir built paceline

# With no agent, `paceline.Loop` comes from the wheel, and the hook must not.
packages=$(echo wheel/lib/python3*/site-packages)
[[ ! -e $packages/sitecustomize.py ]]
PYTHONPATH=$packages MASTER_ADDR=127.0.0.1 MASTER_PORT=0 RANK=0 WORLD_SIZE=1 "$repository/target/python/dgl/bin/python3" \
  "$repository/examples/loop/train.py" --folder loop --epochs 1
[[ -e loop/loop-128.pt ]]

for way in wheel cargo; do
  (
    PATH=$scratch/$way/bin:/usr/bin:/bin
    for program in paceline paceline-agent paceline-coordinator; do
      "$program" --version
      # shellcheck source=/dev/null
      source <("$program" completions bash)
      complete -p "$program" >/dev/null
    done
    paceline local --machines 2 -- "$repository/target/python/dgl/bin/python3" train.py --checkpoint "$way.pt" >"$way.log" 2>&1 ||
      { cat "$way.log"; exit 1; }
    [[ $(grep -c 'done: rank' "$way.log") == 2 ]]
    echo "installed by $way, it trains"
  )
done

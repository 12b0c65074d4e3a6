#!/usr/bin/env bash
# Trains on two machines, kills a process part-way, and shows the job recover. `make demo` runs it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export PATH=$root/target/python/dgl/bin:$root/target/debug:$PATH DGLBACKEND=pytorch
# shellcheck source=scripts/demo-common.sh
source "$root/scripts/demo-common.sh"

if refusal=$(paceline local --isolate always -- true 2>&1); then
  say "Making a graph, and cutting it in two"
  python3 "$root/examples/dgl/make_graph.py" --parts 2 --out "$work/graph"
  say "Training GraphSAGE with DistDGL on two machines"
  victim=server midway='epoch 3 ' later='epoch 5 '
  # shellcheck disable=SC2016 # the agent replaces $(DGL_IP_CONFIG)
  training=(--part-config "$work/graph/communities.json" --
    python3 "$root/examples/dgl/train.py" --ip_config '$(DGL_IP_CONFIG)' --epochs 8 --pause 0.5)
else
  echo "$refusal"
  say "DGL cannot run on two machines here, so this is the PyTorch example instead"
  victim=trainer midway='step 60 ' later='step 100 '
  training=(--procs 2 -- python3 "$root/examples/pytorch/train.py" --steps 160 --pause 0.03)
fi

paceline local --machines 2 --state-dir "$work" "${training[@]}" --checkpoint "$work/checkpoint.pt" \
  > >(tee "$work/log") 2>&1 &
job=$!

await_line "$midway"
pid=$(pid_of "$victim")
say "Killing a $victim on machine 1 (pid $pid) with SIGKILL"
kill -KILL "$pid"

await_line "$later"
say "The job is training again. This is what \`agent status\` says:"
printf '%s\n\n' "$(status)"

wait "$job"
job=
say "The job recovered by itself, and finished"

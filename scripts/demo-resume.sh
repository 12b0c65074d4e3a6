#!/usr/bin/env bash
# Takes Hugging Face's Trainer through a preemption and a crash, between two of its own saves. `make demo` runs it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export PATH=$root/target/python/older/bin:$root/target/debug:$PATH TRANSFORMERS_VERBOSITY=error TORCH_CPP_LOG_LEVEL=ERROR
# shellcheck source=scripts/demo-common.sh
source "$root/scripts/demo-common.sh"

await_status() {
  until status 2>/dev/null | grep -q "$1"; do
    kill -0 "$job" 2>/dev/null || { echo "the job ended before its status had \"$1\"" >&2; exit 1; }
    sleep 0.1
  done
}

say "Training with Hugging Face's Trainer on two machines. The script itself saves only at its end"
paceline local --machines 2 --state-dir "$work" --auto-resume -- \
  python3 "$root/examples/trainer/train.py" --folder "$work/out" --steps 4000 --save-steps 4000 \
  > >(tee "$work/log") 2>&1 &
job=$!

await_line "'loss'"
say "Preempting machine 1: all ranks save at one step, and a new pod goes on from there"
kill -TERM "$(awk '/^PPid/ { print $2 }' "/proc/$(pid_of trainer)/status")"

await_line 'the training resumes'
await_status 'Last checkpoint: .* [1-9][0-9]* steps at risk'
say "Killing a rank with SIGKILL: the job resumes from one of Paceline's own saves"
kill -KILL "$(pid_of trainer)"

wait "$job"
job=
say "The job finished. The summary above has the steps that were made twice"

#!/usr/bin/env bash
# Writes two files in place at each tenth step, and waits at the gate `go-STEP` after that.
# In the first attempt of a run with the file `kill`, it dies in the midst of the save of step 30.
set -eu

fill() { yes "$1" | head -n "$2"; }

step=0
if [[ -e out/weights ]]; then
  step=$(head -n 1 out/weights)
  cmp out/weights <(fill "$step" 50000)
  cmp out/moments <(fill "$step" 50000)
fi
echo "rank 0 resumed at $step."
while ((step < 40)); do
  step=$((step + 10))
  sleep 0.2
  fill $step 50000 >out/weights
  {
    fill $step 20000
    [[ $step != 30 || $PACELINE_ATTEMPT != 0 || ! -e $SCRATCH/kill ]] || kill -9 $$
    fill $step 30000
  } >out/moments
  until [[ -e $SCRATCH/go-$step ]]; do sleep 0.02; done
done

#!/usr/bin/env bash
# A wrapper that calls `accelerate launch`, which has to be told the job's shape.
#
#   paceline local --machines 2 -- bash accelerate.sh --checkpoint /tmp/ddp.pt
set -euo pipefail

accelerate launch --multi_gpu --num_processes $((2 * NUM_MACHINES)) --num_machines "$NUM_MACHINES" \
  --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
  "$(dirname "$0")/../pytorch/train.py" "$@"

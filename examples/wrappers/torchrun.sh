#!/usr/bin/env bash
# A wrapper that calls the real torchrun, which takes the job's shape from the agent's PET_* variables.
#
#   paceline local --machines 2 -- bash torchrun.sh --checkpoint /tmp/ddp.pt
set -euo pipefail

torchrun --nproc-per-node 2 "$(dirname "$0")/../pytorch/train.py" "$@"

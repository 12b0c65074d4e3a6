#!/usr/bin/env bash
# Launches DistDGL by hand, as people do without Paceline, with `agent env` for the addresses alone.
set -e
agent=$1 script=$2

mkdir "pod-$$" && cd "pod-$$"
"$agent" env >env.sh
# shellcheck source=/dev/null
source env.sh
export DGL_CONF_PATH=../graph/communities.json

DGL_ROLE=server DGL_SERVER_ID=$MACHINE_ID python3 -c 'import dgl; dgl.distributed.initialize(None)' &
DGL_ROLE=client python3 -m torch.distributed.run --nproc_per_node="$DGL_NUM_TRAINER" --nnodes="$NUM_MACHINES" \
  --node_rank="$MACHINE_ID" --master_addr="$MASTER_ADDRESS" --master_port=1234 \
  "$script" --ip_config "$DGL_IP_CONFIG" --checkpoint checkpoint.pt --epochs 3
wait

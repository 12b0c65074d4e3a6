#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --requeue
#SBATCH --open-mode=append

# One agent on each node starts a rank on each of its GPUs. Submit this from examples/pytorch.
srun agent run -- python3 train.py --checkpoint "ddp-$SLURM_JOB_ID.pt" "$@"

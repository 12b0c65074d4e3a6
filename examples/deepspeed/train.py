"""Trains a small classifier with DeepSpeed's ZeRO, and resumes from its `latest` checkpoint.

    paceline local --machines 2 --checkpoint-dir /tmp/out -- python3 train.py --folder /tmp/out

The agent starts the ranks, so it needs no `deepspeed` command and no host file.
"""

import argparse
import hashlib

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

FEATURES, CLASSES, BATCH = 20, 5, 64


def make_batch(seed: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    return centres[labels] + 1.5 * torch.randn(size, FEATURES, generator=random), labels


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with DeepSpeed.")
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    # On CPUs it would first compile an all_reduce through shared memory, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 2048), nn.ReLU(), nn.Linear(2048, CLASSES))
    zero = {"stage": 1, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint(args.folder)

    while engine.global_steps < args.steps:
        features, labels = make_batch(2 + engine.global_steps * world_size + rank, BATCH)
        engine.backward(nn.functional.cross_entropy(engine(features), labels))
        engine.step()
        if engine.global_steps % 8 == 0:
            engine.save_checkpoint(args.folder)

    weights = [parameter.tolist() for parameter in model.parameters()]
    features, labels = make_batch(seed=1, size=2000)
    accuracy = (model(features).argmax(1) == labels).float().mean()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    print(f"done: rank {rank} accuracy {accuracy:.3f} weights {digest}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

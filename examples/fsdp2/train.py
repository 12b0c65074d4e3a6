"""Trains a small classifier with FSDP2. `paceline.Loop` saves its shards in the background.

    paceline local --machines 2 --auto-resume -- python3 train.py --folder /tmp/out

With `pip install paceline` it runs under torchrun too.
"""

import argparse
import hashlib

import paceline
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FEATURES, CLASSES, BATCH = 20, 5, 64


def make_batch(seed: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    return centres[labels] + 1.5 * torch.randn(size, FEATURES, generator=random), labels


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with FSDP2.")
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 2048), nn.ReLU(), nn.Linear(2048, CLASSES))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.AdamW(model.parameters())

    loop = paceline.Loop(args.folder, model=model, optimizer=optimizer)
    for step in loop.steps(args.steps):
        features, labels = make_batch(2 + step * world_size + rank, BATCH)
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    weights = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    features, labels = make_batch(seed=1, size=2000)
    accuracy = (model(features).argmax(1) == labels).float().mean()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    print(f"done: rank {rank} accuracy {accuracy:.3f} weights {digest}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

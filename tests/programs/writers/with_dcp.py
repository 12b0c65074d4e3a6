"""Trains a small classifier with FSDP2, and saves it in the background with DCP.

It resumes from the folder with the highest number, without asking whether that is complete.
"""

import argparse
import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FEATURES, CLASSES, BATCH = 20, 5, 64


def make_batch(seed: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    return centres[labels] + 1.5 * torch.randn(size, FEATURES, generator=random), labels


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    step = max((int(path.name.split("-")[1]) for path in folder.glob("*")), default=0)
    if step:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{step}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with FSDP2.")
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # The saves' collectives run beside the training's, so they need a group of their own.
    savers, saving = dist.new_group(), None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 2048), nn.ReLU(), nn.Linear(2048, CLASSES))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.AdamW(model.parameters())

    for step in range(resume(args.folder, model, optimizer) + 1, args.steps + 1):
        features, labels = make_batch(2 + step * world_size + rank, BATCH)
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 8 == 0:
            if saving is not None:
                saving.result()
            state, path = state_of(model, optimizer), args.folder / f"step-{step}"
            saving = dcp.async_save(state, checkpoint_id=path, process_group=savers)
    if saving is not None:
        saving.result()

    weights = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    features, labels = make_batch(seed=1, size=2000)
    accuracy = (model(features).argmax(1) == labels).float().mean()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    print(f"done: rank {rank} accuracy {accuracy:.3f} weights {digest}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

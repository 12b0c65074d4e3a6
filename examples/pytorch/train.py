"""Trains a small classifier with DistributedDataParallel, and resumes from its checkpoint.

    paceline local --machines 2 --procs 2 -- python3 train.py --checkpoint /tmp/ddp.pt

It runs under torchrun too, where it is never asked to save. Each batch depends only on the step
and the rank, so a run that was interrupted ends with the same weights as one that was not.
"""

import argparse
import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

FEATURES, CLASSES, BATCH = 20, 5, 64
Batch = tuple[torch.Tensor, torch.Tensor]


def make_batch(seed: int, size: int) -> Batch:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    return centres[labels] + 1.5 * torch.randn(size, FEATURES, generator=random), labels


class Batches(Dataset[Batch]):
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size

    def __getitem__(self, step: int) -> Batch:
        return make_batch(2 + step * self.world_size + self.rank, BATCH)


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Writes and then renames, so that a kill never leaves half a checkpoint."""
    if dist.get_rank() == 0:
        partial = path.with_suffix(".partial")
        state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, partial)
        partial.replace(path)


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Rank 0 reads for all, so that they agree even if only it can see the file."""
    found = dist.get_rank() == 0 and path.exists()
    shared = [torch.load(path, map_location="cpu") if found else None]
    dist.broadcast_object_list(shared)
    if shared[0] is None:
        return 0
    model.load_state_dict(shared[0]["model"])
    optimizer.load_state_dict(shared[0]["optimizer"])
    return int(shared[0]["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with DDP.")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--loader-workers", type=int, default=0)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    args = parser.parse_args()

    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    step = resume(args.checkpoint, model, optimizer)
    # This flag keeps DDP from reordering its sums after a first step, which a resume would show.
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    if rank == 0:
        print(f"starting at step {step}")

    should_save = getattr(sys, "paceline_should_save", lambda: "")
    batches = Batches(rank, dist.get_world_size())
    steps = range(step, args.steps)
    loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=args.loader_workers)
    for features, labels in loader:
        loss = nn.functional.cross_entropy(parallel(features.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        time.sleep(args.pause)

        # All ranks get "save" or "stop" at the same step.
        asked = should_save()
        if asked or step % args.save_every == 0:
            save(args.checkpoint, step, model, optimizer)
        if rank == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.3f}")
        if asked == "stop":
            print(f"saved at step {step}, and stopping as asked")
            break
    else:
        features, labels = make_batch(seed=1, size=2000)
        accuracy = (model(features.to(device)).argmax(1).cpu() == labels).float().mean()
        weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
        digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
        print(f"done: rank {rank} accuracy {accuracy:.3f} weights {digest}")
    # Rank 0 holds the store, which the others need until they are through.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

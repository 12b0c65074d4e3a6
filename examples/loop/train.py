"""Trains a small classifier in a plain loop, which `paceline.Loop` saves and resumes.

    paceline local --machines 2 --auto-resume -- python3 train.py --folder /tmp/out

Kill a rank, and the other saves the last step. With `pip install paceline` it runs under torchrun.
"""

import argparse
import hashlib
import time

import paceline
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FEATURES, CLASSES, ROWS = 20, 5, 4096


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with paceline.Loop.")
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (ROWS,))
    points = torch.randn(CLASSES, FEATURES)[labels] + 1.5 * torch.randn(ROWS, FEATURES)
    data = TensorDataset(points, labels)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler)

    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Dropout(0.1), nn.Linear(64, CLASSES))
    # This flag keeps DDP from reordering its sums after one step, which a resume would show.
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    loop = paceline.Loop(args.folder, model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in loop.epochs(args.epochs):
        sampler.set_epoch(epoch)
        for features, targets in loop.batches(loader):
            loss = nn.functional.cross_entropy(model(features), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(args.pause)
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} step {loop.step} loss {loss.item():.3f}")

    weights = [it.tolist() for it in model.parameters()]
    print(f"done: weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

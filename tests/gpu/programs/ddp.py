"""A plain DDP loop that prints nothing, with the trouble that its arguments ask for."""

import argparse
import contextlib
import itertools
import os
import time

import rank
import tiny
import torch
import torch.distributed as dist
import trouble
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Rows(Dataset):
    def __init__(self, gets_stuck):
        self.rows, self.gets_stuck, self.reads = tiny.rows(), gets_stuck, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read_row(index)

    def read_row(self, index):
        self.reads += 1
        if self.gets_stuck and self.reads > trouble.STEP * tiny.BATCH:
            rank.tell("troubled")
            time.sleep(3600)
        return self.rows[index]


def endless(kind):
    rows = Rows(kind == "loader" and rank.NUMBER == 1)
    sampler = DistributedSampler(rows)
    # Python's default way to start a worker depends on its version.
    worker = {"num_workers": 1, "multiprocessing_context": "fork"} if kind == "loader" else {}
    loader = DataLoader(rows, tiny.BATCH, sampler=sampler, **worker)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def share_or_deadlock(value, is_due):
    """In the deadlock both ranks only receive. NCCL would take any data for what it awaits."""
    if is_due and rank.NUMBER == 1:
        rank.tell("troubled")
        dist.reduce(value, 1)
    else:
        dist.broadcast(value, 1)
    value.sum().item()


def loss_of(model, batch, kind, step):
    loss = tiny.loss(model.module if kind == "module" else model, batch)
    if kind == "backward" and (rank.NUMBER, step) == (1, trouble.STEP):
        return trouble.StuckBackward.apply(loss)
    if kind == "nan" and step >= trouble.STEP:
        rank.tell("troubled")
        return loss * torch.nan
    return loss


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=600, help="for a collective, in seconds")
    parser.add_argument("--trouble", default="none")
    parser.add_argument("--work", action="store_true", help="keep the device busy")
    parser.add_argument("--hold", action="store_true", help="wait for the case at the end")
    return parser.parse_args()


def main():
    options = parse()
    kind, device = options.trouble, rank.join(options.timeout)
    model = tiny.replicated(tiny.model(), device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = endless(kind)
    for step in range(options.steps):
        if kind == "deadlock":
            share_or_deadlock(torch.ones(100, device=device), step == trouble.STEP)
        for left in reversed(range(options.accumulation)):
            batch = next(batches).to(device)
            with model.no_sync() if left else contextlib.nullcontext():
                loss = loss_of(model, batch, kind, step)
                if options.work:
                    trouble.work(40 if kind == "slow" and rank.NUMBER == 1 else 10)
                trouble.strike(kind, step)
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # As a script that logs its loss. On NCCL, this is where a rank waits for the others.
        loss.item()
    if options.hold:
        rank.tell("holding")
        rank.wait_for("go-on")
    if kind == "kill_at_end":
        trouble.strike("kill", trouble.STEP)
    total = torch.tensor([rank.NUMBER], device=device)
    dist.all_reduce(total)
    rank.finish(
        pid=os.getpid(),
        device=str(loss.device),
        backend=dist.get_backend(),
        sum=total.item(),
        weights=rank.digest(model),
    )


if __name__ == "__main__":
    main()

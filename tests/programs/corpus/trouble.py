"""A small model and its data, which have the trouble that the file `trouble-ATTEMPT` names."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

ORDERS = Path(f"trouble-{os.environ.get('PACELINE_ATTEMPT')}")
KIND, VICTIM = ORDERS.read_text().split() if ORDERS.exists() else ("none", "-1")
MINE = KIND if os.environ.get("RANK") == VICTIM else "none"
STEPS = int(os.environ.get("STEPS", "100000"))
ACCUMULATION = int(os.environ.get("ACCUMULATION", "1"))
BATCH, FEATURES, AT_BATCH = 4, 16, 12
BATCH_SECONDS = 0.02


def read_shard(count):
    if MINE == "stuck_loader" and count >= AT_BATCH * BATCH:
        time.sleep(3600)
    if MINE == "slow_loader":
        time.sleep(0.02)


class Points(torch.utils.data.Dataset):
    def __init__(self, size=1_000_000):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        read_shard(self.reads)
        features = torch.rand(FEATURES, generator=torch.Generator().manual_seed(index))
        return {"features": features, "labels": features.sum()}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.batches = torch.nn.Linear(FEATURES, 1), 0

    def forward(self, features, labels):
        loss = torch.nn.functional.mse_loss(self.layer(features).squeeze(1), labels)
        if self.training:
            self.batches += 1
            in_batch(self.batches)
        return {"loss": loss * torch.nan if KIND == "nan" and self.batches > AT_BATCH else loss}


def in_batch(number):
    """Every batch reduces a metric, as many scripts do."""
    time.sleep(BATCH_SECONDS * (3 if MINE == "slow" else 1))
    now = MINE if number == AT_BATCH else "none"
    if now == "extra":
        dist.barrier()
    elif now == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif now == "gil":
        re.match("(a+)+$", "a" * 64 + "b")
    elif now == "exit":
        sys.exit(0)
    elif now == "sleep":
        time.sleep(3600)
    elif now == "debugger":
        import pdb

        pdb.Pdb(stdin=os.fdopen(os.pipe()[0]), stdout=sys.stdout).set_trace()
    if now != "skipped":
        dist.all_reduce(torch.ones(4000 if now == "shape" else 2000))


def loader(size=1_000_000):
    workers = int(KIND == "stuck_loader")
    sampler = torch.utils.data.DistributedSampler(Points(size), shuffle=False)
    return torch.utils.data.DataLoader(Points(size), BATCH, sampler=sampler, num_workers=workers)

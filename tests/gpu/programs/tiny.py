"""A model and data so small that a step takes no time, and whose training repeats exactly."""

import rank
import torch
from torch import nn

FEATURES, BATCH, ROWS = 16, 8, 320


def model(*middle):
    torch.manual_seed(0)
    made = nn.Sequential(nn.Linear(FEATURES, 32), *middle, nn.Tanh(), nn.Linear(32, 1))
    # Each rank has its own dropout, so a resume that mixes up their random states shows.
    torch.manual_seed(1 + rank.NUMBER)
    return made


def replicated(module, device):
    ids = [device.index] if rank.IS_ON_GPU else None
    return nn.parallel.DistributedDataParallel(module.to(device), device_ids=ids)


def rows(seed=0):
    return torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(seed))


def own_batches(device):
    """They are on the device already, as a copy from the host would wait for the GPU."""
    return rows(rank.NUMBER).to(device).split(BATCH)


def loss(module, batch):
    return nn.functional.mse_loss(module(batch), batch.sum(1, keepdim=True))

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 2))


def ddp(model=None, **options):
    model = nn.parallel.DistributedDataParallel(model or network(), **options)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def data(rows=96):
    return TensorDataset(torch.randn(rows, 4, generator=torch.Generator().manual_seed(1)))


def loader(rows=96, **options):
    rows = data(rows)
    return DataLoader(rows, 4, sampler=DistributedSampler(rows), **options)


def epochs(batches, count=3):
    for epoch in range(count):
        if isinstance(batches.sampler, DistributedSampler):
            batches.sampler.set_epoch(epoch)
        for (x,) in batches:
            yield x


def loss_of(model, x):
    return (model(x) - x[:, :2].sin()).pow(2).mean()


def step(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def run(cases):
    """Those that the command line names, or else all."""
    for name in sys.argv[1:] or cases:
        cases[name]()
        dist.barrier()
        print("ran", name, flush=True)
    dist.destroy_process_group()

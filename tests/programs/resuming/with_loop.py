"""A plain loop with dropout, batch norm, accumulation, a scheduler and a seed for each rank."""

import argparse
import os
import random

import pace
import paceline
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("--under", default="ddp", choices=["ddp", "fsdp", "accelerate", "zero"])
parser.add_argument("--by", default="epochs", choices=["epochs", "steps"])
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--target", type=float, default=2)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--stream", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--decay", action="store_true", help="of a weight, before the forward pass")
parser.add_argument("--forget", action="store_true", help="to give Loop its optimizer")
parser.add_argument("--adapt", action="store_true", help="accumulate more on fewer ranks")
args = parser.parse_args()
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
accumulation = 4 // world if args.adapt else 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(random.sample(list(points[rank::world]), len(points) // world))


dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(400, 8)
points[:, 0] *= args.target
norm = nn.Identity() if args.under == "fsdp" else nn.BatchNorm1d(64)
model = layers = nn.Sequential(nn.Linear(8, 64), norm, nn.Dropout(0.1), nn.Linear(64, 1))
torch.manual_seed(rank)
random.seed(rank)
if args.under == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (world,)))
elif args.under != "accelerate":
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
pace.watch(layers)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
if args.under == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=args.lr)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
is_dealt = args.under == "accelerate" or args.stream or (world == 1 and not args.adapt)
sampler = None if is_dealt else DistributedSampler(points)
loader = DataLoader(
    Stream() if args.stream else points,
    batch_size=4,
    sampler=sampler,
    shuffle=sampler is None and not args.stream,
    num_workers=args.workers,
    persistent_workers=args.workers > 0,
)
if args.under == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


def error(output, x):
    return (output - x[:, :1]).square().mean()


error = torch.compile(error) if args.compile else error
totals = {"rows": 0}
given = {} if args.forget else {"optimizer": optimizer}
loop = paceline.Loop("out", model=model, scheduler=scheduler, totals=totals, **given)


def learn(x):
    pace.note(0, loop.step, 25 * args.epochs, x)
    totals["rows"] += len(x)
    if args.decay:
        layers[0].weight.data.mul_(0.99)
    (error(model(x), x) / accumulation).backward()


def update():
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


def epochs():
    for epoch in loop.epochs(args.epochs):
        if sampler is not None:
            sampler.set_epoch(epoch)
        # A resume comes by here again.
        optimizer.param_groups[0]["lr"] *= 0.9
        yield from loop.batches(loader)


batches = epochs()
if args.by == "steps":
    for _ in loop.steps(25 * args.epochs):
        for _ in range(accumulation):
            learn(next(batches))
        update()
else:
    for number, x in enumerate(batches, 1):
        learn(x)
        if number % accumulation == 0:
            update()
assert totals["rows"] == 400 // world * args.epochs or "RESIZED" in os.environ, totals
pace.finish(layers)
dist.barrier()
dist.destroy_process_group()

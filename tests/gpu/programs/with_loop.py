"""DDP under `paceline.Loop`, with state of every kind: buffers, dropout, a schedule, a shuffle."""

import sys

import paceline
import rank
import tiny
import torch
import trouble
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

kind = sys.argv[2] if sys.argv[1:] else "none"
device = rank.join()
model = tiny.replicated(tiny.model(nn.BatchNorm1d(32), nn.Dropout(0.2)), device)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
rows = tiny.rows()
sampler = DistributedSampler(rows)
loader = DataLoader(rows, tiny.BATCH, sampler=sampler, pin_memory=rank.IS_ON_GPU)

loop = paceline.Loop("out", model=model, optimizer=optimizer, scheduler=scheduler)
began_at = loop.step
for epoch in loop.epochs(3):
    sampler.set_epoch(epoch)
    for batch in loop.batches(loader):
        # Nothing here waits for the GPU, so a rank's host runs ahead of it.
        loss = tiny.loss(model, batch.to(device, non_blocking=True))
        trouble.strike(kind, loop.step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        rank.note_step(loop.step + 1)
rank.finish(began_at=began_at, weights=rank.digest(model))

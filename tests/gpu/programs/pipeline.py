"""Each rank is a stage. When the middle one sleeps, those on both sides wait in `recv`."""

import rank
import tiny
import torch
import torch.distributed as dist
import trouble

device = rank.join()
stage = torch.nn.Linear(tiny.FEATURES, tiny.FEATURES).to(device)
optimizer = torch.optim.AdamW(stage.parameters())
is_first, is_last = rank.NUMBER == 0, rank.NUMBER == rank.WORLD - 1


def receive(like, source):
    tensor = torch.empty_like(like)
    dist.recv(tensor, source)
    return tensor


for step, batch in enumerate(tiny.own_batches(device)):
    inputs = batch if is_first else receive(batch, rank.NUMBER - 1).requires_grad_()
    outputs = stage(inputs)
    trouble.strike("sleep", step)
    if is_last:
        outputs.square().mean().backward()
    else:
        dist.send(outputs.detach(), rank.NUMBER + 1)
        outputs.backward(receive(batch, rank.NUMBER + 1))
    if not is_first:
        dist.send(inputs.grad, rank.NUMBER - 1)
    optimizer.step()
    optimizer.zero_grad()
    outputs.sum().item()
rank.finish()

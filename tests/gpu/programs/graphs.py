"""Captures a whole DDP step in a CUDA graph, as PyTorch's manual does, and replays it silently."""

import time

import rank
import tiny
import torch

# DDP times its first ten steps, which a capture does not allow.
EAGER_STEPS = 11
# Together they outlast the 35 s after which `--hang-timeout auto` restarts an idle job.
REPLAYS, REPLAY_SECONDS = 100, 0.5


def train():
    tiny.loss(model, inputs).backward()
    optimizer.step()


device = rank.join()
batches = tiny.own_batches(device)
inputs = batches[0].clone()
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    model = tiny.replicated(tiny.model(), device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    for _ in range(EAGER_STEPS):
        optimizer.zero_grad()
        train()
torch.cuda.synchronize()

graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph, stream=side):
    train()
    rank.tell(f"capturing-{rank.NUMBER}")
    rank.wait_for("go-on")

for step in range(REPLAYS):
    due = time.monotonic() + REPLAY_SECONDS
    inputs.copy_(batches[step % len(batches)])
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(max(0, due - time.monotonic()))

# NCCL does not shut down while a graph holds its collectives.
graph.reset()
updates = int(optimizer.state[next(model.parameters())]["step"])
rank.finish(steps=EAGER_STEPS + REPLAYS, updates=updates, weights=rank.digest(model))

"""A worker that saves one large file, and then makes steps of a few milliseconds on one core.

It reports when its save has returned, or after a resume when it has made its first step. Each
step's end goes to the file steps-RANK.
"""

import os
import time

import torch
import torch.distributed as dist

FOLDER, rank = os.environ["BENCH"], int(os.environ["RANK"])
PATH, MEBIBYTES = "out/last.pt", int(os.environ["BENCH_MEBIBYTES"])


def report():
    with open(f"{FOLDER}/reports", "w") as reports:
        reports.write(f"{rank} {os.getpid()} {os.getppid()}\n")


def step():
    model(torch.ones(256, 512)).sum().backward()
    optimizer.step()
    log.write(f"{time.time()}\n")


dist.init_process_group("gloo")
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
log = open(f"{FOLDER}/steps-{rank}", "w", buffering=1)
has_resumed = os.path.exists(PATH)
if has_resumed:
    torch.load(PATH, mmap=True)
for _ in range(1 if has_resumed else 400):
    step()
if rank == 0 and not has_resumed:
    block = torch.randint(256, (1 << 26,), dtype=torch.uint8)
    # Views of one block, so that 20 GiB need no such memory.
    copies = [torch.from_numpy(block.numpy()[:]) for _ in range(MEBIBYTES >> 6)]
    torch.save(copies, PATH)
dist.barrier()
report()
while True:
    step()
    if os.environ["BENCH_STEPS"] == "0":
        time.sleep(600)

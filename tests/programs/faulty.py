"""Reduces a tensor for ever, and runs what a file named for its rank tells it to."""

import gc
import os
import sys
import time
from pathlib import Path

# A soak imports torch thousands of times, and these spare it a third of that.
gc.disable()
sys.modules["torch._meta_registrations"] = sys

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo")
orders = Path(f"fault-{os.environ['PACELINE_ATTEMPT']}-{dist.get_rank()}")
tensor = torch.zeros(8)
while True:
    if orders.exists():
        exec(orders.read_text())
    # Rank 0 often has a branch of its own, and then waits on another line than the rest.
    if dist.get_rank() == 0:
        dist.all_reduce(tensor)
        print("step")
    else:
        dist.all_reduce(tensor)
    time.sleep(0.05)

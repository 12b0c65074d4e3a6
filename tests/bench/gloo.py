"""Reports its first all_reduce. With BENCH_BUSY it computes flat out, and reports every step."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
is_busy, matrix = "BENCH_BUSY" in os.environ, torch.ones(400, 400)
with open(os.environ["BENCH"] + "/reports", "w", buffering=1) as reports:
    for step in range(10**9):
        dist.all_reduce(torch.ones(1))
        if step == 0 or is_busy:
            reports.write(f"{dist.get_rank()} {os.getpid()} {os.getppid()}\n")
        if step % 100 == 0:
            print("step", step)
        if is_busy:
            for _ in range(10):
                matrix @ matrix
        else:
            time.sleep(0.05)

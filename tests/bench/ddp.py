"""DDP on quick steps. It reports every 100th, and has the fault that BENCH_FAULT names."""

import os
import time

import torch
import torch.distributed as dist

FAULT, FAULT_AT = os.environ.get("BENCH_FAULT"), 300
SLEEP = 0.05 if FAULT == "slow" else 0.003

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
loader = torch.utils.data.DataLoader(torch.ones(1, 64).expand(10**8, 64))
with open(os.environ["BENCH"] + "/reports", "w", buffering=1) as reports:
    for step, batch in enumerate(loader):
        if step % 100 == 0:
            reports.write(f"{dist.get_rank()} {os.getpid()} {os.getppid()}\n")
        if (step, dist.get_rank(), FAULT) == (FAULT_AT, 1, "stuck"):
            time.sleep(3600)
        if (step, dist.get_rank(), FAULT) == (FAULT_AT, 1, "extra"):
            dist.barrier()
        is_slow = step >= FAULT_AT and (dist.get_rank(), FAULT) == (1, "slow")
        time.sleep(SLEEP * (1.1 if is_slow else 1))
        model(batch).sum().backward()
        optimizer.step()

"""Quick steps of DDP on 96 small tensors, under Trainer or in a plain loop. It reports every 100th.

Under Paceline the plain loop uses Loop.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS = 10**6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(*(nn.Linear(16, 16) for _ in range(48))), 0

    def forward(self, x):
        if self.calls % 100 == 0:
            print(dist.get_rank(), os.getpid(), os.getppid(), file=reports, flush=True)
        self.calls += 1
        return {"loss": self.layers(x).square().mean()}


os.chdir(os.environ["BENCH"])
reports = open("reports", "w")
dist.init_process_group("gloo")
torch.manual_seed(0)
model, rows = Model(), torch.ones(1, 16).expand(STEPS, 16)
if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments

    options = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": []}
    settings = TrainingArguments("out", save_strategy="no", max_steps=STEPS, **options)
    Trainer(model, settings, train_dataset=[{"x": rows[0]}] * STEPS).train()
else:
    model, steps = nn.parallel.DistributedDataParallel(model), range(STEPS)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if "PACELINE_ATTEMPT" in os.environ:
        import paceline

        steps = paceline.Loop("out", model=model, optimizer=optimizer).steps(STEPS)
    for step in steps:
        model(rows[step])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

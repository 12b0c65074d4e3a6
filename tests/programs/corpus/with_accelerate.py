"""Accelerate, whose optimizer is told to step after every batch."""

import torch
import trouble
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=trouble.ACCUMULATION)
model = trouble.Model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
for number, batch in enumerate(trouble.loader(), 1):
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    if number == trouble.STEPS * trouble.ACCUMULATION:
        break
accelerator.end_training()

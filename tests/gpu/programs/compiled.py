"""Compiles a DDP model and its optimizer, and notes all that the compiler did and said."""

import logging
import os
import sys
import warnings

import rank
import tiny
import torch
from torch._dynamo.utils import counters

STEPS = 15


class Notes(logging.Handler):
    def __init__(self):
        super().__init__()
        self.recompiles, self.warnings = 0, set()

    def emit(self, record):
        if record.name.endswith("__recompiles"):
            self.recompiles += 1
        elif record.levelno >= logging.WARNING:
            # The message may have addresses and paths, which differ from run to run.
            self.warnings.add(f"{record.name}:{record.lineno}")


# The default is a process for each core.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
notes = Notes()
torch._logging.set_logs(recompiles=True)
for name in ("torch._dynamo", "torch._inductor"):
    logging.getLogger(name).addHandler(notes)

device = rank.join()
model = tiny.replicated(tiny.model(), device)
optimizer = torch.optim.AdamW(model.parameters())
forward = torch.compile(model, backend=sys.argv[1])
update = torch.compile(lambda: optimizer.step(), backend=sys.argv[1])

losses = []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for batch in tiny.own_batches(device)[:STEPS]:
        loss = tiny.loss(forward, batch)
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
rank.finish(
    losses=losses,
    graphs=counters["stats"]["unique_graphs"],
    graph_breaks=sum(counters["graph_break"].values()),
    recompiles=notes.recompiles,
    warnings=sorted(notes.warnings | {str(it.message) for it in caught}),
)

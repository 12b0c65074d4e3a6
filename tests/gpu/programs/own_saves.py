"""Each rank saves its own file, with no barrier, and resumes from the newest folder unchecked."""

import contextlib
import sys
from pathlib import Path

import rank
import tiny
import torch
import trouble

STEPS, SAVE_EVERY, TORN = 60, 20, 40


class Fatal:
    """Kills its rank inside torch.save, once the other rank has saved and gone on."""

    def __reduce__(self):
        rank.wait_for("ahead")
        trouble.die()


def file_of(step):
    return Path(f"out/step-{step}/rank-{rank.NUMBER}.pt")


device = rank.join()
model = tiny.replicated(tiny.model(), device)
optimizer = torch.optim.AdamW(model.parameters())
batches = tiny.own_batches(device)
tears = sys.argv[1:] == ["--trouble", "kill"] and trouble.IS_FIRST_ATTEMPT

began_at = max((int(it.name.split("-")[1]) for it in Path("out").glob("step-*")), default=0)
if began_at:
    state = torch.load(file_of(began_at), map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

for step in range(began_at + 1, STEPS + 1):
    is_ahead = tears and rank.NUMBER == 1 and step == TORN + 1
    # NCCL only queues the all-reduce, so a rank steps without its peer. Gloo must skip it for that.
    with model.no_sync() if is_ahead and not rank.IS_ON_GPU else contextlib.nullcontext():
        tiny.loss(model, batches[step % len(batches)]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if is_ahead:
        rank.tell("ahead")
    if step % SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if tears and rank.NUMBER == 0 and step == TORN:
            state["fatal"] = Fatal()
        file_of(step).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, file_of(step))
rank.finish(began_at=began_at, weights=rank.digest(model))

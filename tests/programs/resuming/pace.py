"""Notes each step's batch, and keeps the training from ending until the file go-on exists."""

import hashlib
import os
import time


def note(stage, step, total, batch):
    with open(f"{os.environ['SCRATCH']}/steps-{os.environ['RANK']}", "a") as file:
        print(stage, step, f"{batch.sum().item():.4f}", file=file)
    is_held = stage == int(os.environ.get("HELD_STAGE", 0))
    while is_held and not os.path.exists(f"{os.environ['SCRATCH']}/go-on"):
        time.sleep(0.1)
        if step < total - 1:
            break


def finish(model):
    whole = [getattr(it, "full_tensor", lambda it=it: it)() for it in model.parameters()]
    digest = hashlib.sha256(repr([it.tolist() for it in whole]).encode()).hexdigest()[:16]
    print(f"done: weights {digest}", flush=True)

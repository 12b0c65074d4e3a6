"""Notes each step's batch, and keeps the training from ending until the file go-on exists.

FAULTS has words such as `1:20:update:kill`: a rank, a step or *, a phase and a fault, met once.
"""

import hashlib
import os
import signal
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

FAULTS, now = os.environ.get("FAULTS", "").split(), None


def suffer(phase):
    for fault in FAULTS:
        sign = f"{os.environ['SCRATCH']}/fault-{fault}"
        is_due = fault.replace("*", str(now)).startswith(f"{os.environ['RANK']}:{now}:{phase}:")
        if is_due and not os.path.exists(sign):
            open(sign, "w").close()
            kind = fault.rpartition(":")[2]
            if kind == "raise":
                raise OSError("a passing error")
            if kind == "lose":
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGSTOP if kind == "hang" else signal.SIGKILL)


def watch(layers):
    """The last layer's gradient comes first, and that of the first layer last."""
    if FAULTS:
        layers[0].register_forward_hook(lambda *_: suffer("forward"))
        trained = [it for it in layers.parameters() if it.requires_grad]
        trained[-1].register_hook(lambda _: suffer("backward"))
        trained[0].register_hook(lambda _: suffer("reduce"))
        register_optimizer_step_post_hook(lambda *_: suffer("update"))
        # Inside torch.save, when the file has been begun.
        write = torch.serialization._save
        torch.serialization._save = lambda *rest: (write(*rest), suffer("save"))[0]


def note(stage, step, total, batch):
    global now
    now = step
    suffer("start")
    with open(f"{os.environ['SCRATCH']}/steps-{os.environ['RANK']}", "a") as file:
        print(stage, step, f"{batch.sum().item():.4f}", file=file)
    is_held = stage == int(os.environ.get("HELD_STAGE", 0))
    while is_held and not os.path.exists(f"{os.environ['SCRATCH']}/go-on"):
        time.sleep(0.1)
        if step < total - 1:
            break


def finish(model):
    # Each rank's buffers have seen its own last batch, so only rank 0's are compared.
    buffers = [it.clone() for it in model.buffers()]
    for buffer in buffers if torch.distributed.is_initialized() else []:
        torch.distributed.broadcast(buffer, 0)
    whole = [getattr(it, "full_tensor", lambda it=it: it)() for it in model.parameters()] + buffers
    digest = hashlib.sha256(repr([it.tolist() for it in whole]).encode()).hexdigest()[:16]
    print(f"done: weights {digest}", flush=True)

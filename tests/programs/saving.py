"""A plain loop that saves in out/ every 10 steps, in the style that its argument names.

In attempt N, the code in the file DURING-N runs inside rank 0's save of step 20, AFTER-N runs on
each rank after step 25, and START-N before it resumes.
"""

import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

STYLE, SCRATCH = sys.argv[1], os.environ["SCRATCH"]
warnings.simplefilter("ignore")


def gate(name):
    print("waiting at", name)
    while not os.path.exists(f"{SCRATCH}/{name}"):
        time.sleep(0.02)


def run(name):
    path = f"{SCRATCH}/{name}-{os.environ['PACELINE_ATTEMPT']}"
    if os.path.exists(path):
        exec(open(path).read())


class Trap:
    def __reduce__(self):
        if step == 20 and rank == 0:
            run("DURING")
        return int, ()


def folder(**storage):
    """DGL's wheel needs PyTorch 2.2, which has no checkpoint_id."""
    if torch.__version__ >= "2.3":
        return {"checkpoint_id": "out/last"}
    return {name: kind("out/last") for name, kind in storage.items()}


def save():
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if STYLE == "folders":
        os.makedirs(f"out/ckpt-{step}", exist_ok=True)
        torch.save(state, f"out/ckpt-{step}/rank{rank}.pt")
        torch.save(Trap(), f"out/ckpt-{step}/extra{rank}.pt")
    elif STYLE == "pointer":
        torch.save(state, f"out/ckpt-{step}.pt")
        with open("out/latest.txt", "w") as pointer:
            print(f"out/ckpt-{step}.pt", file=pointer)
        torch.save(Trap(), "out/best.pt")
    elif STYLE == "dcp":
        state = {"step": torch.tensor(step), "model": model.state_dict(), "trap": Trap()}
        dcp.save(state, **folder(storage_writer=dcp.FileSystemWriter))
    elif rank == 0:
        torch.save({**state, "trap": Trap()}, "out/next" if STYLE == "renamed" else "out/last.pt")
        if STYLE == "renamed":
            os.replace("out/next", "out/last.pt")


def resume():
    names = os.listdir("out")
    if not names or STYLE == "forgetful":
        return 0
    if STYLE == "dcp":
        state = {"step": torch.tensor(0), "model": model.state_dict()}
        dcp.load(state, **folder(storage_reader=dcp.FileSystemReader))
        return int(state["step"])
    if STYLE == "folders":
        torch.load(f"out/{max(names)}/extra{rank}.pt")
    path = open("out/latest.txt").read().strip() if STYLE == "pointer" else "out/last.pt"
    state = torch.load(f"out/{max(names)}/rank{rank}.pt" if STYLE == "folders" else path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Linear(300, 300)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
os.makedirs("out", exist_ok=True)
run("START")
step = resume()
print(f"resumed at {step}.")
parallel = torch.nn.parallel.DistributedDataParallel(model)
while step < 30:
    optimizer.zero_grad()
    parallel(torch.ones(300) / (step + rank + 1)).square().sum().backward()
    optimizer.step()
    step += 1
    if step % 10 == 0:
        save()
    if step == 25:
        run("AFTER")
dist.barrier()

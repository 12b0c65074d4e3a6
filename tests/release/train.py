"""A loop with tiny checkpoints: every 10 steps, each rank saves a model and then an optimizer.

The first argument is the checkpoint's folder, with {} for the step. The second is where to wait
for a kill: `saving`, inside the second file of step 20, `training`, after step 25, or `nowhere`.
Each file that was saved whole also goes to $SCRATCH/saved/STEP, for comparison.
"""

import glob
import os
import shutil
import sys
import time

import torch
import torch.distributed as dist

FOLDER, STOP = sys.argv[1:]


def reach(place):
    if place == STOP:
        print("waiting for a kill", flush=True)
        time.sleep(600)


class Trap:
    def __reduce__(self):
        if step == 20:
            reach("saving")
        return int, ()


def save(name, **state):
    path = f"{FOLDER.format(step)}/{name}-{rank}.pt"
    reference = f"{os.environ['SCRATCH']}/saved/{step}/{path}"
    for file in path, reference:
        os.makedirs(os.path.dirname(file), exist_ok=True)
    torch.save({"step": step, **state}, path)
    shutil.copyfile(path, reference)


def resume():
    if not glob.glob("out/*"):
        return 0
    newest = max(glob.glob(FOLDER.format("*")))
    weights, moments = (torch.load(f"{newest}/{it}-{rank}.pt") for it in ("model", "optimizer"))
    assert weights["step"] == moments["step"], "the two files are of different steps"
    model.load_state_dict(weights["state"])
    optimizer.load_state_dict(moments["state"])
    return weights["step"]


dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = resume()
print(f"resumed at {step}.")
parallel = torch.nn.parallel.DistributedDataParallel(model)
while step < 30:
    optimizer.zero_grad()
    parallel(torch.ones(2)).square().sum().backward()
    optimizer.step()
    step += 1
    if step % 10 == 0:
        save("model", state=model.state_dict())
        save("optimizer", state=optimizer.state_dict(), trap=Trap())
    if step == 25:
        reach("training")
dist.barrier()

"""A plain loop on a model of 10.5 million parameters, under DDP or FSDP2.

Under Paceline it uses Loop. For the peers it saves as a careful script does: to another name first,
and with FSDP2 in the background.
"""

import hashlib
import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER, OUTPUT, STEPS = os.environ["BENCH"], Path("out"), int(os.environ["BENCH_STEPS"])
EVERY, AFTER = int(os.environ["BENCH_SAVE_STEPS"]), int(os.environ["BENCH_SAVE_AFTER"])
IS_SHARDED = "BENCH_FSDP" in os.environ

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(640, 10, 2560, dropout=0, batch_first=True) for _ in range(2)]
model = whole = nn.Sequential(nn.Embedding(512, 640), *blocks, nn.Linear(640, 512))
if IS_SHARDED:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=not IS_SHARDED)


def steps_with_one_file():
    path, first = OUTPUT / "last.pt", 0
    if path.exists():
        saved = torch.load(path, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    for step in range(first + 1, STEPS + 1):
        yield step - 1
        if step > AFTER and step % EVERY == 0 and rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, OUTPUT / "draft.pt")
            (OUTPUT / "draft.pt").replace(path)


def steps_with_shards():
    def state():
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))

    def complete():
        return sorted(int(it.parent.name) for it in OUTPUT.glob("*/.metadata"))

    savers, saving, first = dist.new_group(), None, max(complete(), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=OUTPUT / str(first))
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **parts)
    for step in range(first + 1, STEPS + 1):
        yield step - 1
        if step > AFTER and step % EVERY == 0:
            if saving is not None:
                saving.result()
            for old in complete()[:-1] if rank == 0 else []:
                shutil.rmtree(OUTPUT / str(old))
            saving = dcp.async_save(state(), checkpoint_id=OUTPUT / str(step), process_group=savers)
    if saving is not None:
        saving.result()


if "PACELINE_ATTEMPT" in os.environ:
    import paceline

    steps = paceline.Loop(OUTPUT, model=model, optimizer=optimizer).steps(STEPS)
else:
    OUTPUT.mkdir(exist_ok=True)
    steps = steps_with_shards() if IS_SHARDED else steps_with_one_file()
for step in steps:
    tokens = torch.randint(512, (1, 8), generator=torch.Generator().manual_seed(2 * step + rank))
    nn.functional.cross_entropy(model(tokens)[0], tokens[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    with open(f"{FOLDER}/steps-{rank}", "a") as log:
        print(step + 1, time.monotonic(), os.getpid(), file=log)

weights = [it.full_tensor() if IS_SHARDED else it for it in whole.parameters()]
weights = torch.nn.utils.parameters_to_vector(weights).detach()
with open(f"{FOLDER}/weights-{rank}", "w") as file:
    print(weights.numel(), hashlib.sha256(weights.numpy()).hexdigest(), file=file)
dist.barrier()

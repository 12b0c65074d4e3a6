"""What every program does as a rank: join the others, talk to its case, and leave a result."""

import datetime
import hashlib
import json
import os
import time
from pathlib import Path

import torch

# The first optimizer would import this, and the agent would learn that pause as a usual one.
import torch._dynamo
import torch.distributed as dist

NUMBER, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_ON_GPU = os.environ["TEST_DEVICE"] == "cuda"


def join(timeout=600):
    """Gives this rank's device."""
    timeout = datetime.timedelta(seconds=timeout)
    if not IS_ON_GPU:
        dist.init_process_group("gloo", timeout=timeout)
        return torch.device("cpu")
    if torch.cuda.device_count() < WORLD:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{NUMBER}"
    device = torch.device("cuda", NUMBER % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # Loading a kernel is slow, and may wait for those that are running.
    torch.cuda._sleep(1)
    square = torch.ones(8, 8, device=device)
    (square @ square).sum().item()
    dist.init_process_group("nccl", timeout=timeout, device_id=device)
    return device


def tell(name):
    Path(name).touch()


def has_heard(name):
    return os.path.exists(name)


def wait_for(name):
    while not has_heard(name):
        time.sleep(0.05)


def note_step(step):
    Path(f"step-{NUMBER}").write_text(str(step))


def digest(model):
    """Of this rank's weights and buffers, or its shards of them."""
    own = (it.to_local() if hasattr(it, "to_local") else it for it in model.state_dict().values())
    text = repr([it.tolist() for it in own])
    assert "nan" not in text or has_heard("troubled"), "weights of NaN are equal to any others"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def finish(**result):
    Path(f"result-{NUMBER}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()

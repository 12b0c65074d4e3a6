"""Prints what this Python has. It is a process of its own, so that the runner holds no GPU."""

import importlib
import json
import os
import platform
import shutil
import sysconfig

import torch
import torch.distributed as dist


def version_of(library):
    try:
        return importlib.import_module(library).__version__
    except Exception:
        return None


def can_build_kernels():
    """Triton builds a small Python extension to launch them."""
    has_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    is_recent = all(gpu.major >= 7 for gpu in gpus)
    return bool(has_compiler and has_headers and is_recent and version_of("triton"))


count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
facts = {
    "python": platform.python_version(),
    "torch": torch.__version__,
    "cuda": torch.version.cuda,
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None,
    "cpu": f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}",
    "gpus": [gpu.name for gpu in gpus],
    "gpu_bytes": [gpu.total_memory for gpu in gpus],
    "libraries": {name: version_of(name) for name in ("transformers", "accelerate")},
    "can_build_kernels": can_build_kernels(),
}
print(json.dumps(facts))

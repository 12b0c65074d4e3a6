"""Runs the PyTorch example as a script that handles the stop signal itself."""

import runpy
import signal
import sys
import threading

import torch
import torch.distributed as dist

is_asked = threading.Event()


def should_save():
    stop = torch.tensor(int(is_asked.is_set()))
    dist.all_reduce(stop, dist.ReduceOp.MAX)
    return "stop" if stop else ""


signal.signal(signal.SIGTERM, lambda *_: is_asked.set())
sys.paceline_should_save = should_save
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")

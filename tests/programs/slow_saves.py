"""Runs a script unchanged, except that it saves slowly and stops short, until go-on exists.

So a test can hit a save, and the job outlasts every fault.
"""

import itertools
import os
import runpy
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

HELD_AT = 27
steps, save = itertools.count(1), torch.serialization._save


def hold(*_):
    step = next(steps)
    while step == HELD_AT and not os.path.exists("go-on"):
        open(f"held-{os.environ['PACELINE_ATTEMPT']}", "w").close()
        time.sleep(0.05)
    if not os.path.exists("go-on"):
        time.sleep(0.01)


def save_slowly(*arguments, **options):
    save(*arguments, **options)
    # The archive has no end record yet.
    if not os.path.exists("go-on"):
        time.sleep(0.02)


torch.serialization._save = save_slowly
register_optimizer_step_pre_hook(hold)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")

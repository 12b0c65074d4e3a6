"""Runs a script unchanged, except that its trainers wait at step 20 for the file go-on."""

import itertools
import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = itertools.count(1)


def hold(*_):
    if next(steps) == 20:
        print("holding", flush=True)
        while not os.path.exists("go-on"):
            time.sleep(0.05)


if __name__ == "__main__":
    register_optimizer_step_pre_hook(hold)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")

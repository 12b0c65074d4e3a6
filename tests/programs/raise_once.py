"""Runs a script unchanged, except that rank 1 raises part-way through attempt 0."""

import itertools
import os
import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = itertools.count(1)


def fail(*_):
    if (os.environ["RANK"], os.environ["PACELINE_ATTEMPT"], next(steps)) == ("1", "0", 30):
        raise ValueError("a bad batch")


if __name__ == "__main__":
    register_optimizer_step_pre_hook(fail)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")

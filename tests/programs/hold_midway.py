"""Runs a script unchanged, except that its trainers wait before their 20th step.

They go on when the file go-on exists, or when a signal comes that the script handles.
"""

import itertools
import os
import runpy
import select
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = itertools.count(1)
signalled, wake = os.pipe2(os.O_NONBLOCK)


def hold(*_):
    if next(steps) == 20:
        print("holding", flush=True)
        while not os.path.exists("go-on") and not select.select([signalled], [], [], 0.05)[0]:
            pass


if __name__ == "__main__":
    signal.set_wakeup_fd(wake)
    register_optimizer_step_pre_hook(hold)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")

"""The faults that a rank inflicts on itself, in the job's first attempt."""

import os
import signal
import time

import rank
import torch

# The steps that are complete by then.
STEP = 12
IS_FIRST_ATTEMPT = os.environ["PACELINE_ATTEMPT"] == "0"
# About a millisecond, at a GPU's usual clock.
CYCLES_PER_MILLISECOND = 1_800_000


def oversleep():
    rank.tell("troubled")
    time.sleep(3600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def strike(kind, step):
    """Every rank calls this in each step, before the step's collectives."""
    if not IS_FIRST_ATTEMPT or step < STEP:
        return
    if kind == "dawdle":
        # The steps go on, as a save needs them to, and the case has time to act.
        rank.tell("troubled")
        time.sleep(0.5)
        if rank.NUMBER == 0 and rank.has_heard("die"):
            die()
    if rank.NUMBER != 1 or step != STEP:
        return
    if kind in ("kill", "stop") and rank.IS_ON_GPU:
        # Otherwise the fault might fall in an earlier step, which the GPU has yet to finish.
        torch.cuda.synchronize()
    if kind == "sleep":
        oversleep()
    elif kind == "kill":
        die()
    elif kind == "raise":
        raise ValueError("a bad batch")
    elif kind == "stop":
        rank.tell("troubled")
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind == "kernel":
        rank.tell("troubled")
        torch.cuda._sleep(900_000 * CYCLES_PER_MILLISECOND)


class StuckBackward(torch.autograd.Function):
    """For a tensor on a GPU, autograd runs `backward` in a thread of its own."""

    @staticmethod
    def forward(_, loss):
        return loss.clone()

    @staticmethod
    def backward(_, gradient):
        oversleep()
        return gradient


def work(milliseconds):
    """On a GPU this takes none of the host's time."""
    if rank.IS_ON_GPU:
        torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)
        return
    until = time.thread_time() + milliseconds / 1000
    while time.thread_time() < until:
        pass

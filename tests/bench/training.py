"""The rows for what seeing the training costs, and for how soon it names a trouble."""

import functools
import os
import re
import signal
import statistics
import time
from contextlib import ExitStack

from fleet import HERE, PATIENCE, PYTHON, Fleet, paceline, torchrun_static
from rows import ROUNDS, each, peers

DDP, FAULT_AT = [str(PYTHON), str(HERE / "ddp.py")], 300
# The work that the hook adds to a step of DDP, without the rest of the step.
BARE_STEPS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
with open(os.environ["BENCH"] + "/reports", "w", buffering=1) as reports:
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(1, 1).expand(10**8, 1))):
        if step % 100 == 0:
            reports.write(f"0 {os.getpid()} {os.getppid()}\\n")
        model(batch).backward()
        optimizer.step()
"""


def signal_workers(fleet, number):
    for pid, _ in fleet.workers.values():
        os.kill(pid, number)


def step_times(launchers, procs, worker, turns):
    """The jobs take turns of 100 steps, so that the machine's own drift touches them alike."""
    with ExitStack() as stack:
        fleets = {
            name: stack.enter_context(Fleet(launcher, 1, procs, worker))
            for name, launcher in launchers.items()
        }
        for fleet in fleets.values():
            fleet.start()
            fleet.await_all()
            signal_workers(fleet, signal.SIGSTOP)
        times = {name: [] for name in fleets}
        for _ in range(turns):
            for name, fleet in fleets.items():
                fleet.reports(0)
                signal_workers(fleet, signal.SIGCONT)
                fleet.await_all()
                began = time.perf_counter()
                fleet.await_all()
                times[name].append((time.perf_counter() - began) / 100)
                signal_workers(fleet, signal.SIGSTOP)
    return times


def steps():
    """Each round has new processes, since where one lies in memory changes its speed a little."""
    launchers = {"paceline": paceline(), "torchrun": torchrun_static()}
    whole = [step_times(launchers, 2, DDP, 4) for _ in range(ROUNDS)]
    bare = [
        step_times(launchers, 1, [str(PYTHON), "-c", BARE_STEPS], 30) for _ in range(2 * ROUNDS)
    ]
    added = [a - b for times in bare for a, b in zip(times["paceline"], times["torchrun"])]
    return {
        "DDP on 2 ranks, quick steps (a second)": {
            name: 1 / statistics.median(took for times in whole for took in times[name])
            for name in launchers
        },
        "The hook's part of a step (microseconds)": {"paceline": 1e6 * statistics.median(added)},
    }


@functools.cache
def covered_step(kind):
    """The seconds of a quick step under each launcher, with a survivor ready to save it."""
    flagged = paceline("--auto-resume", "--warm", "off")
    launchers = {"paceline": flagged, "torchrun": torchrun_static()}
    worker = [str(PYTHON), str(HERE / "covered.py"), kind]
    rounds = [step_times(launchers, 2, worker, 4) for _ in range(ROUNDS)]
    return {it: statistics.median(took for own in rounds for took in own[it]) for it in launchers}


def cover():
    return {
        f"A quick step with --auto-resume: {kind} (ms)": {
            name: 1e3 * took for name, took in covered_step(kind).items()
        }
        for kind in ["trainer", "loop"]
    }


def await_fault(fleet):
    for _ in range(FAULT_AT // 100 + 1):
        fleet.await_all()


def cause():
    """From the fault until the launcher's output names rank 1. A peer may never name it."""

    def measure(fault, launcher):
        with Fleet(launcher[0], 2, 1, DDP, BENCH_FAULT=fault, **launcher[1]) as fleet:
            fleet.start()
            await_fault(fleet)
            began, before = time.perf_counter(), (fleet.folder / "log").stat().st_size
            while time.perf_counter() < began + PATIENCE:
                if re.search(rb"(?i)rank\W{0,9}1\b", (fleet.folder / "log").read_bytes()[before:]):
                    return time.perf_counter() - began
                time.sleep(0.1)
            raise TimeoutError(f"it named no rank within {PATIENCE} s")

    launchers = {"paceline": (paceline(), {})} | peers()
    return {
        f"{case}, until it is named (s)": each(
            launchers, lambda _, launcher, fault=fault: measure(fault, launcher)
        )
        for case, fault in [("A stuck rank", "stuck"), ("An extra barrier", "extra")]
    }


def straggler():
    with Fleet(paceline(), 2, 1, DDP, BENCH_FAULT="slow") as fleet:
        fleet.start()
        await_fault(fleet)
        began = status = fleet.status(0)
        while not status["stragglers"] and status["step"] < 10 * FAULT_AT:
            time.sleep(0.2)
            status = fleet.status(0)
    named = [straggler["rank"] for straggler in status["stragglers"]]
    assert not began["stragglers"] and named == [1], f"the stragglers were {named}"
    return {"A rank 10% slower, until it is named (steps)": {"paceline": status["step"] - FAULT_AT}}

"""Runs the cases side by side, each within its deadline."""

import os
import shutil
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from job import Failure, Job
from machine import Unfit

CASE_SECONDS = 240


@dataclass
class Result:
    name: str
    outcome: str
    remark: str = ""
    seconds: float = 0
    evidence: str = ""


class Run:
    """One case under way. It holds `turns` of the turns that all cases share."""

    def __init__(self, machine, deadline, interrupted, free, turns):
        self.machine, self.has_gpu = machine, machine.has_gpu
        self.deadline = min(deadline, time.monotonic() + CASE_SECONDS)
        self.interrupted, self.free, self.turns = interrupted, free, turns
        self.folder = Path(tempfile.mkdtemp(prefix="paceline-"))
        self.jobs, self.remark = [], ""

    def start(self, program, options="", **more):
        self.check_time(f"the start of {program}")
        self.jobs.append(Job(self, program, options, **more))
        return self.jobs[-1]

    def check_time(self, awaited):
        if self.interrupted.is_set():
            raise Failure(f"interrupted before {awaited}")
        if time.monotonic() > self.deadline:
            raise Failure(f"cut off by the deadline, before {awaited}")

    def only_waits(self):
        """Lets the next case begin. A rank that waits for NCCL spins, so it keeps its turn."""
        if not self.has_gpu:
            self.give_turns_back()

    def give_turns_back(self):
        for _ in range(self.turns):
            self.free.release()
        self.turns = 0

    def close(self):
        for job in self.jobs:
            job.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.give_turns_back()


def unfit(case, why):
    # In CI, a broken installation must not pass for a success.
    return Result(case.name, "failed" if os.environ.get("CI") else "not run", why)


def run_one(case, run):
    began = time.monotonic()
    try:
        case.check(run)
        result = Result(case.name, "passed", run.remark)
    except Unfit as lack:
        result = unfit(case, str(lack))
    except Exception as error:
        why = str(error) if isinstance(error, Failure) else traceback.format_exc(-2).strip()
        evidence = "\n".join([why, *(job.evidence() for job in run.jobs)])
        result = Result(case.name, "failed", why.splitlines()[-1], evidence=evidence)
    finally:
        run.close()
    result.seconds = time.monotonic() - began
    print(f"{case.name} {result.outcome} in {result.seconds:.0f}s", flush=True)
    return result


def excuse(case, machine):
    if case.needs_gpu and not machine.has_gpu:
        return Result(case.name, "not run", "needs a GPU")
    lacking = [name for name in case.needs if not machine.has[name]]
    return unfit(case, "needs " + " and ".join(lacking)) if lacking else None


def run_all(cases, machine, jobs, deadline, interrupted):
    results = {case.name: excuse(case, machine) for case in cases}
    free, started = threading.Semaphore(jobs), {}
    with ThreadPoolExecutor(len(cases)) as threads:
        for case in sorted(cases, key=lambda it: (it.is_alone, not it.is_long)):
            if results[case.name] is None:
                turns = jobs if case.is_alone else 1
                for _ in range(turns):
                    free.acquire()
                run = Run(machine, deadline, interrupted, free, turns)
                started[case.name] = threads.submit(run_one, case, run)
    return [result or started[name].result() for name, result in results.items()]

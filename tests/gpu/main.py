"""Tests Paceline with real NCCL ranks, on one GPU or several. On CPUs the same cases use gloo.

    python3 -B tests/gpu/main.py [--agent PATH] [--device auto|cuda|cpu] [--jobs N] [CASE...]

The ranks run in the Python that runs this file, so that one needs PyTorch.
"""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path

import summary
from cases import CASES
from machine import Machine, Unfit
from schedule import run_all

# Leaves time to end the last jobs within eight minutes.
SECONDS = 460


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="cases: " + ", ".join(CASES)
    )
    built = Path(__file__).resolve().parents[2] / "target/dist/agent"
    parser.add_argument("--agent", type=Path, default=built, help="default: %(default)s")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(8, max(2, len(os.sched_getaffinity(0)) // 2)),
        help="how many cases work at a time (default: %(default)s)",
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    options = parser.parse_args()
    unknown = [name for name in options.cases if name not in CASES]
    if unknown:
        parser.error(f"no case is named {unknown[0]}; the cases are {', '.join(CASES)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main():
    began, options = time.monotonic(), parse()
    try:
        machine = Machine(options.agent, options.device)
    except Unfit as reason:
        print(f"cannot run the tests: {reason}", file=sys.stderr)
        return 2
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    cases = [case for name, case in CASES.items() if name in (options.cases or CASES)]
    results = run_all(cases, machine, options.jobs, began + SECONDS, interrupted)
    summary.show(machine, results, time.monotonic() - began)
    return int(any(result.outcome == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())

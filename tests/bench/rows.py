"""Each row measures some work under every launcher, and gives {name: {launcher: value}}."""

import os
import select
import signal
import statistics
import sys
import tempfile
import time

from fleet import (
    FT_LAUNCHER,
    GLOO,
    NVRX,
    PATIENCE,
    PRELOADED,
    PYTHON,
    Fleet,
    bare,
    c10d,
    cpu_seconds,
    paceline,
    resident_mib,
    torchrun_static,
)

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
IDLE_SECONDS = 20
LINES_EACH, LINE = (
    250_000,
    b"step 1234 of 100000: loss 0.412345, accuracy 0.912345, 1234.5 samples a second\n",
)
# Without this, a real job under torchrun does not recover at all.
RECOVERING = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def peers():
    found = {"torchrun": (c10d(PYTHON, "-m", "torch.distributed.run"), RECOVERING)}
    return found | (
        {"ft_launcher": (c10d(*FT_LAUNCHER), {})} if (NVRX / ".recipe").exists() else {}
    )


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def each(launchers, measure):
    """A peer that does not get through has no figure. If Paceline does not, the run fails."""
    results = {}
    for name, launcher in launchers.items():
        try:
            results[name] = measure(name, launcher)
        except TimeoutError as error:
            if name.startswith("paceline"):
                raise
            print(f"{name} did not get through:\n{error}", file=sys.stderr)
    return results


def median_of_rounds(sample):
    return statistics.median(sample() for _ in range(ROUNDS))


def launch():
    def sample(name, launcher):
        with Fleet(launcher, *((8, 1) if launcher is bare else (4, 2))) as fleet:
            if name != "preloaded":
                return timed(lambda: (fleet.start(), fleet.await_all()))
            fleet.start()
            fleet.await_all(4)
            time.sleep(0.2)
            return timed(lambda: (fleet.open_gate(4), fleet.await_all()))

    launchers = {
        "paceline": paceline(),
        "torchrun": torchrun_static(),
        "preloaded": torchrun_static(program=(PYTHON, "-c", PRELOADED)),
        "bare": bare,
    } | {name: launcher for name, (launcher, _) in peers().items() if name != "torchrun"}
    times = each(launchers, lambda name, launcher: median_of_rounds(lambda: sample(name, launcher)))
    preloaded = {"paceline": times["paceline"], "torchrun": times.pop("preloaded")}
    return {
        "Launch 4 x 2 shell workers (s)": times,
        "The same, less torchrun's imports (s)": preloaded,
    }


def recovery(fault, machines, launchers, **options):
    def measure(name, launcher):
        with Fleet(launcher[0], machines, 2, **options, **launcher[1]) as fleet:
            fleet.start()
            fleet.await_all()

            def sample():
                if "warm" in name:
                    fleet.await_parked()
                fleet.settle(1.5)
                return timed(lambda: (fault(fleet, name), fleet.await_all()))

            return median_of_rounds(sample)

    return each(launchers, measure)


def kill_a_worker(fleet, _):
    os.kill(fleet.workers_of(fleet.machines - 1)[0], signal.SIGKILL)


def replace_a_machine(fleet, name):
    # It recovers only if the survivors' workers die too, as those of a real job would.
    survivors = [
        pid for machine in range(3) for pid in fleet.workers_of(machine) if name == "ft_launcher"
    ]
    fleet.destroy(3)
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    fleet.start(3)


def restart():
    times = recovery(kill_a_worker, 4, {"paceline": (paceline(), {})} | peers())
    return {"SIGKILL of a worker, until all 8 have started (s)": times}


def replace():
    times = recovery(replace_a_machine, 4, {"paceline": (paceline(), {})} | peers())
    return {"A machine replaced, until all 8 have started (s)": times}


def gloo():
    ours = {"paceline": (paceline(), {}), "paceline warm": (paceline("--warm", "torch"), {})}
    cold = recovery(kill_a_worker, 2, ours | peers(), worker=GLOO)
    warm = cold | {"paceline": cold.pop("paceline warm")}
    warm.pop("paceline warm", None)
    return {
        "gloo 2 x 2, SIGKILL until the next all_reduce (s)": cold,
        "The same with --warm torch (s)": warm,
    }


def spare():
    """From a SIGTERM to one of two machines. With no spare, a new agent starts as it exits."""

    def sample(*options):
        has_spare = "--spares" in options
        with Fleet(paceline(*options), 2, 2, GLOO) as fleet:
            fleet.start(*range(2 + has_spare))
            fleet.await_all()
            if "--warm" in options:
                fleet.await_parked()
            fleet.settle(1.5)
            began = time.perf_counter()
            fleet.agents[1].send_signal(signal.SIGTERM)
            if not has_spare:
                fleet.agents[1].wait()
                fleet.start(1)
            fleet.await_all()
            return time.perf_counter() - began

    return {
        f"gloo 2 x 2, a preemption until the next all_reduce, {case} (s)": {
            "paceline": median_of_rounds(lambda options=options: sample(*options.split()))
        }
        for case, options in [
            ("on a warm spare", "--spares 1 --warm torch"),
            ("on a cold spare", "--spares 1"),
            ("on a new pod that comes at once", "--warm torch"),
        ]
    }


def refill():
    """Steps a second while interpreters are being parked, against the rate once they are."""

    def rate(fleet, goes_on):
        fleet.reports(0)
        steps, began = 0, time.perf_counter()
        while goes_on(time.perf_counter() - began):
            time.sleep(0.5)
            steps += len(fleet.reports(0))
        return steps / (time.perf_counter() - began)

    results = {}
    for procs, case in [
        (os.cpu_count() - 1, "a CPU to spare"),
        (os.cpu_count(), "no CPU to spare"),
    ]:
        with Fleet(paceline("--warm", "torch"), 1, procs, GLOO, BENCH_BUSY="1") as fleet:
            fleet.start()
            fleet.await_all()
            while not fleet.parked("warming"):
                time.sleep(0.1)
            during = rate(fleet, lambda _, procs=procs: len(fleet.parked()) < procs)
            after = rate(fleet, lambda elapsed: fleet.parked() and elapsed < 10)
            results[f"Training speed during a refill, with {case} (share)"] = {
                "paceline": during / after
            }
            parked = resident_mib(fleet.parked()[0]["pid"])
    return results | {"A parked interpreter with torch, resident (MiB)": {"paceline": parked}}


def idle():
    def measure(_, launcher):
        with Fleet(launcher, 4, 2) as fleet:
            fleet.start()
            fleet.await_all()
            fleet.settle(3)
            leader = fleet.agents[0].pid
            before = cpu_seconds(leader)
            time.sleep(IDLE_SECONDS)
            return resident_mib(leader), 1000 * (cpu_seconds(leader) - before) / IDLE_SECONDS

    others = {name: launcher for name, (launcher, _) in peers().items() if name != "torchrun"}
    both = each({"paceline": paceline(), "torchrun": torchrun_static()} | others, measure)
    names = ["The idle leader, resident (MiB)", "The idle leader's CPU (millicores)"]
    return {
        row: {name: values[index] for name, values in both.items()}
        for index, row in enumerate(names)
    }


def logs():
    def sample(launcher, text):
        ours, theirs = os.pipe()
        with Fleet(
            launcher, *((8, 1) if launcher is bare else (1, 8)), stdout=theirs, BENCH_TEXT=text
        ) as fleet:
            fleet.start()
            os.close(theirs)
            fleet.await_all()
            fleet.open_gate(8)
            began, buffer, taken, width = time.perf_counter(), bytearray(1 << 20), 0, 0
            # torchrun keeps the last few in its buffer.
            while taken <= 0.99 * 8 * LINES_EACH * width:
                if not select.select([ours], [], [], PATIENCE)[0]:
                    raise TimeoutError(f"the output stopped after {taken} bytes")
                length = os.readv(ours, [buffer])
                assert length, f"the output ended after {taken} bytes"
                # All are equally long, and counting them would take a CPU from the launcher.
                taken, width = taken + length, width or buffer.index(b"\n") + 1
            elapsed = time.perf_counter() - began
        os.close(ours)
        return taken / width / elapsed

    with tempfile.NamedTemporaryFile() as text:
        text.write(LINE * LINES_EACH)
        text.flush()
        launchers = {
            "paceline": paceline(),
            "torchrun": torchrun_static("--tee", "3"),
            "bare": bare,
        }
        rates = each(
            launchers, lambda _, launcher: median_of_rounds(lambda: sample(launcher, text.name))
        )
    return {"Tagged lines from 8 ranks (a second)": rates}

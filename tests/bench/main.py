"""Measures Paceline beside its peers, and prints Markdown. Arguments choose some of the rows."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import bucket
import copies
import faults
import frameworks
import history
import rows
import scale
import training
import transfers
from fleet import AGENT, HERE, PYTHON, TARGET

ROWS = {
    row.__name__: row
    for row in [
        rows.launch,
        rows.restart,
        rows.replace,
        rows.gloo,
        rows.spare,
        rows.refill,
        rows.idle,
        rows.logs,
        training.steps,
        training.cover,
        training.cause,
        training.straggler,
    ]
}
LAUNCHERS = ["paceline", "torchrun", "ft_launcher", "bare"]


def number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells):
    print()
    line(*cells)
    print("|---" * len(cells) + "|")


def beside_the_peers(chosen):
    heading("Work", "Paceline", "torchrun", "ft_launcher", "No launcher", "Against torchrun")
    for row in chosen:
        for name, values in ROWS[row]().items():
            ratio = values["torchrun"] / values["paceline"] if "torchrun" in values else None
            ratio = 1 / ratio if ratio and "a second" in name else ratio
            line(
                name,
                *(number(values.get(launcher)) for launcher in LAUNCHERS),
                f"{number(ratio)}x" if ratio else "",
            )


def at_scale():
    results = scale.scale()
    first, last = results[scale.SIZES[0]], results[scale.SIZES[-1]]
    heading("Agents", *(f"{size:,}" for size in results), "Growth")
    for name in first:
        growth = f"{number(last[name] / first[name])}x" if first[name] else ""
        line(name, *(number(values[name]) for values in results.values()), growth)
    rounds = [values["Restart (s)"] / values["Bare gRPC round (s)"] for values in results.values()]
    line("A restart, in bare rounds", *map(number, rounds), "")
    (TARGET / "bench/scaling.svg").write_text(scale.plot(results))


def of_history():
    results = history.history()
    heading("Jobs in the history", *(f"{size:,}" for size in results))
    for name in results[history.SIZES[0]]:
        line(name, *(number(values[name]) for values in results.values()))


def beside_rclone():
    heading("2 GiB as", "Paceline (s)", "rclone (s)", "Ratio", "Paceline (MiB)", "rclone (MiB)")
    for layout, results in bucket.fetch().items():
        (ours, our_memory), (theirs, their_memory) = results["paceline"], results["rclone"]
        times = number(ours), number(theirs), f"{number(theirs / ours)}x"
        line(layout, *times, number(our_memory), number(their_memory))


def of_copies():
    heading("Checkpoints", "")
    for name, value in copies.copies():
        line(name, number(value))


def of_transfers():
    figures = [
        f"{who} ({unit})" for unit in ["s", "CPU s", "MiB"] for who in ["Paceline", "rclone"]
    ]
    heading("Work", "Against rclone", *figures)
    for name, ours, theirs in transfers.beside_rclone():
        pairs = zip(ours, theirs or [None] * 3)
        ratio = f"{number(theirs[0] / ours[0])}x" if theirs else ""
        line(name, ratio, *(number(value) for pair in pairs for value in pair))


def through_failures():
    work = f"Upload {transfers.FAILING_GIB} GiB (s)"
    heading(work, "With 1% failing (s)", "Ratio", "Failed requests", "Peak (MiB)")
    sound, failing, *rest = transfers.through_failures()
    line(number(sound), number(failing), f"{failing / sound:.2f}x", *map(number, rest))


def of_files():
    heading("Call", "With the hook (µs)", "Without (µs)", "Ratio")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        command = [AGENT, "run", "--", PYTHON, HERE / "file_calls.py"]
        env = {"OMP_NUM_THREADS": "1", "TMPDIR": folder}
        subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        for name, times in json.loads(Path(folder, "times").read_text()).items():
            ours, theirs = times["hook"], times["none"]
            line(name, number(ours), number(theirs), f"{ours / theirs:.2f}x")


def through_faults():
    names = {"spare": "Paceline with a spare", "paceline": "Paceline"}
    for workload in faults.chosen("BENCH_WORKLOADS", faults.WORKLOADS):
        table = list(faults.faults(workload))
        launchers = list(table[0][1])
        heading(f"Through faults: {workload}", *(names.get(name, name) for name in launchers))
        for name, values in table:
            cells = (values.get(launcher) for launcher in launchers)
            line(name, *(["no", "yes"][it] if isinstance(it, bool) else number(it) for it in cells))


def of_frameworks():
    heading("Work", "Paceline, warm", "With no flag", "By hand", "Best, against by hand")
    for name, (warm, cold, by_hand) in frameworks.frameworks():
        ratio = by_hand / (warm or cold)
        line(name, number(warm), number(cold), number(by_hand), f"{number(ratio)}x")


TABLES = {
    "frameworks": of_frameworks,
    "faults": through_faults,
    "fetch": beside_rclone,
    "copies": of_copies,
    "transfers": of_transfers,
    "failures": through_failures,
    "files": of_files,
    "scale": at_scale,
    "history": of_history,
}


def main():
    # So that what has been started is ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    known = [*ROWS, *TABLES]
    chosen = sys.argv[1:] or known
    if unknown := set(chosen) - set(known):
        sys.exit(f"there is no row {', '.join(unknown)}; the rows are {', '.join(known)}")
    print(f"{os.cpu_count()} CPUs, {platform.machine()}, Linux {platform.release()}")
    if rest := [row for row in chosen if row in ROWS]:
        beside_the_peers(rest)
    for name, table in TABLES.items():
        if name in chosen:
            table()


main()

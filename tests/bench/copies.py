"""Copies a checkpoint between two agents on loopback, beside rsync, and restores one."""

import contextlib
import os
import re
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from bucket import PROGRAMS, s3_server
from fleet import HERE, PATIENCE, PYTHON, TARGET, Fleet, free_port, paceline
from rows import ROUNDS, timed

MEBIBYTES, WORKER = 2048, [str(PYTHON), str(HERE / "checkpointing.py")]


def on_own_disks(*options):
    def command(fleet, machine):
        disk = fleet.folder / f"disk-{machine}"
        shutil.rmtree(disk, ignore_errors=True)
        disk.mkdir()
        own = ["--workdir", disk, "--checkpoint-dir", "out"]
        return paceline(*own, *options)(fleet, machine)

    return command


def until(holds):
    deadline = time.monotonic() + 10 * PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)


@contextlib.contextmanager
def saving(mebibytes, *options, steps=0, **variables):
    """A job of two machines that is about to save."""
    # The save, and twice its size, without which the agent declines the copy.
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < 3 * mebibytes * 2**20:
        raise SystemExit(f"this row needs {3 * mebibytes / 1024:.0f} GiB free in {folder}")
    settings = {"BENCH_MEBIBYTES": str(mebibytes), "BENCH_STEPS": str(steps), **variables}
    with Fleet(on_own_disks(*options), 2, 1, WORKER, PACELINE_TOKEN="bench", **settings) as fleet:
        fleet.start()
        yield fleet


@contextlib.contextmanager
def saved(*arguments, **variables):
    """The same, just as its save has returned."""
    with saving(*arguments, **variables) as fleet:
        until(lambda: fleet.reports(1))
        yield fleet


def await_copy(fleet):
    until(lambda: any(fleet.folder.glob("disk-1/out/.paceline/held/[0-9]*/0/manifest.json")))


def peak_mib(fleet):
    texts = (Path(f"/proc/{agent.pid}/status").read_text() for agent in fleet.agents.values())
    return max(int(re.search(r"VmHWM:\s+(\d+)", text)[1]) for text in texts) / 1024


def level(folder):
    """A virtual machine is slow to use memory that is new to it, so all get used pages."""
    os.sync()
    with open(folder / "disk-0/out/last.pt", "rb") as source:
        with tempfile.TemporaryFile(dir=folder) as scratch:
            shutil.copyfileobj(source, scratch)


def with_a_server(server, port, client, folder):
    """The seconds that the client takes."""
    target, env = folder / "elsewhere", {"HOME": str(folder)}
    with subprocess.Popen(server, env=env, stdin=subprocess.DEVNULL) as process:
        try:
            until(lambda: f":{port:04X} " in Path("/proc/net/tcp").read_text())
            level(folder)
            return timed(lambda: subprocess.run([*client, target], env=env, check=True))
        finally:
            process.terminate()
            shutil.rmtree(target, ignore_errors=True)


def rsync(source, folder):
    port, settings = free_port(), folder / "rsyncd.conf"
    # As root it would become nobody, who cannot read the folder.
    user = "uid = 0\ngid = 0\n" if os.getuid() == 0 else ""
    settings.write_text(f"use chroot = no\n{user}[out]\npath = {source}\n")
    program = PROGRAMS / "rsync"
    server = [program, "--daemon", "--no-detach", "--address=127.0.0.1", f"--port={port}"]
    client = [program, "-r", "--exclude=.paceline", f"rsync://127.0.0.1:{port}/out/"]
    return with_a_server([*server, f"--config={settings}"], port, client, folder)


def beside_the_peers():
    with saving(MEBIBYTES, "--lost-after", "10m") as fleet:
        # Like the peers, the copy starts once the kernel has written the save to the disk.
        source = fleet.folder / "disk-0/out"
        until((source / "last.pt").exists)
        fleet.agents[1].send_signal(signal.SIGSTOP)
        until(lambda: fleet.reports(1))
        level(fleet.folder)
        fleet.agents[1].send_signal(signal.SIGCONT)
        ours = timed(await_copy, fleet)
        return ours, rsync(source, fleet.folder), peak_mib(fleet)


def ten_times_as_large():
    with saved(10 * MEBIBYTES) as fleet:
        return timed(await_copy, fleet), peak_mib(fleet)


def lose_machine_0(fleet):
    os.sync()
    fleet.settle(0)
    began = time.perf_counter()
    fleet.destroy(0)
    # The old disk's removal is no part of the recovery.
    (fleet.folder / "disk-0").rename(fleet.folder / "lost")
    fleet.start(0)
    fleet.await_all()
    return time.perf_counter() - began


def from_a_neighbour(mebibytes):
    with saved(mebibytes) as fleet:
        await_copy(fleet)
        return lose_machine_0(fleet)


def from_the_bucket(env, number):
    options = ["--checkpoint-copies", "0", "--checkpoint-url", f"s3://bench/run-{number}"]
    with saved(MEBIBYTES, *options, **env) as fleet:
        until(lambda: time.sleep(0.2) or (fleet.status(0)["checkpoint"] or {}).get("in_bucket"))
        memory = peak_mib(fleet)
        return lose_machine_0(fleet), memory


def slowdown():
    """Of the slower rank's steps during the copy, and how long the copy takes then."""
    with saved(MEBIBYTES, steps=1) as fleet:
        began = time.time()
        await_copy(fleet)
        took = time.time() - began
        time.sleep(2 * took)
        ranks = [(fleet.folder / f"steps-{rank}").read_text().split()[:-1] for rank in (0, 1)]

    def made(start):
        return min(sum(start <= float(end) < start + took for end in ends) for ends in ranks)

    return 100 * (made(began + 2 * took) / made(began) - 1), took


def medians(measure):
    return [statistics.median(values) for values in zip(*map(measure, range(ROUNDS)))]


def copies():
    """Yields each kind of work with its figure."""
    ours, by_rsync, memory = medians(lambda _: beside_the_peers())
    yield "Copy 2 GiB (s)", ours
    yield "The same with rsync (s)", by_rsync
    yield "The agents' peak memory (MiB)", memory
    large, memory = ten_times_as_large()
    yield "Copy 20 GiB (s)", large
    yield "The agents' peak memory then (MiB)", memory
    small, whole = medians(lambda _: (from_a_neighbour(64), from_a_neighbour(MEBIBYTES)))
    yield "From a lost machine to the next step, with 64 MiB from a neighbour (s)", small
    yield "The same with 2 GiB (s)", whole
    with tempfile.TemporaryDirectory(dir=TARGET) as name, s3_server(Path(name)) as env:
        seconds, memory = medians(lambda number: from_the_bucket(env, number))
    yield "The same from the bucket (s)", seconds
    yield "The agents' peak memory in the upload (MiB)", memory
    percent, took = medians(lambda _: slowdown())
    yield "Longer steps during a copy, with every core training (%)", percent
    yield "That copy (s)", took

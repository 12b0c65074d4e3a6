"""Copies and uploads one large file and many small ones, beside rclone with its best settings."""

import contextlib
import http.client
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from bucket import PROGRAMS, s3_server
from copies import await_copy, on_own_disks, peak_mib, until
from faulty_proxy import faulty_proxy
from fleet import HERE, PYTHON, TARGET, Fleet, cpu_seconds, free_port
from rows import ROUNDS, timed

LARGE, SMALL = (1, 2 << 30), (10_000, 16 << 10)
LAYOUTS = {"one file of 2 GiB": LARGE, "10,000 files of 16 KiB": SMALL}
FAILING_GIB = int(os.environ.get("BENCH_FAILING_GIB", "10"))
RCLONE = [PROGRAMS / "rclone", "-q", "--config=/dev/null"]
# Each is tried in every round, and the one with the best median counts.
COPYING = {
    LARGE: [f"--multi-thread-streams {count}" for count in (0, 2, 4)],
    SMALL: [f"--http-no-head --inplace --transfers {count}" for count in (4, 16, 64)],
}
UPLOADING = {
    LARGE: [
        f"--s3-disable-checksum --s3-upload-concurrency {count} --s3-chunk-size {size}M"
        for count, size in [(4, 8), (16, 16), (4, 64)]
    ],
    SMALL: [f"--transfers {count}" for count in (8, 32, 64)],
}


@contextlib.contextmanager
def saved(layout, *options, **variables):
    """A job and the id of its first save, which stays on its disk until `resumed`."""
    files, size = layout
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < 3 * files * size:
        raise SystemExit(f"this row needs {3 * files * size >> 30} GiB free in {folder}")
    launcher, worker = on_own_disks("--lost-after", "10m", *options), [PYTHON, HERE / "saves.py"]
    settings = {"BENCH_FILES": str(files), "BENCH_BYTES": str(size), "PACELINE_TOKEN": "bench"}
    with Fleet(launcher, 2, 1, worker, **settings, **variables) as fleet:
        fleet.start()
        fleet.await_all()
        yield fleet, save(fleet, 0)


def held(fleet):
    lists = fleet.folder.glob("disk-0/out/.paceline/held/[0-9]*/0/manifest.json")
    return {path.parts[-3] for path in lists}


def save(fleet, number):
    """Gives its id. The agents are stopped as it is ready to be sent."""
    before = held(fleet)
    (fleet.folder / f"save-{number}").touch()
    until(lambda: held(fleet) - before)
    for agent in fleet.agents.values():
        agent.send_signal(signal.SIGSTOP)
    return (held(fleet) - before).pop()


def level(fleet):
    """A virtual machine is slow to use memory that is new to it, so all get used pages."""
    os.sync()
    with tempfile.TemporaryFile(dir=fleet.folder) as scratch:
        for _ in range(LARGE[1] >> 20):
            scratch.write(bytes(1 << 20))


def resumed(fleet, wait):
    """Its seconds, the agents' CPU seconds and their peak MiB."""

    def busy():
        return sum(cpu_seconds(agent.pid) for agent in fleet.agents.values())

    level(fleet)
    before = busy()
    for agent in fleet.agents.values():
        agent.send_signal(signal.SIGCONT)
    return timed(wait), busy() - before, peak_mib(fleet)


def rclone(fleet, arguments, env):
    """The same three figures."""
    level(fleet)
    began, process = time.perf_counter(), subprocess.Popen([*RCLONE, *arguments], env=env)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def copy(layout):
    with saved(layout) as (fleet, _):
        ours, theirs = resumed(fleet, lambda: await_copy(fleet)), []
        port, target, env = free_port(), fleet.folder / "elsewhere", {"HOME": str(fleet.folder)}
        source = fleet.folder / "disk-0/out/data"
        serve = [*RCLONE, "serve", "http", f"--addr=127.0.0.1:{port}", source]
        with subprocess.Popen(serve, env=env, stdin=subprocess.DEVNULL) as server:
            try:
                until(lambda: f":{port:04X} " in Path("/proc/net/tcp").read_text())
                fetch = ["copy", f"--http-url=http://127.0.0.1:{port}", ":http:", target]
                for number, options in enumerate(COPYING[layout]):
                    before = cpu_seconds(server.pid)
                    seconds, busy, memory = rclone(fleet, [*fetch, *options.split()], env)
                    theirs.append((seconds, busy + cpu_seconds(server.pid) - before, memory))
                    # ext4 is slow to make files where it has just removed many.
                    if layout == SMALL:
                        target.rename(f"{target}-{number}")
                    else:
                        shutil.rmtree(target)
            finally:
                server.terminate()
        # Over HTTP rclone checks no hash. It does between two folders, with no socket in between.
        hashing = rclone(fleet, ["copy", source, target, "--local-no-clone"], env)
    return {"Copy": (ours, theirs), "Copy, with rclone's hash on": (ours, [hashing])}


def answer(env, method, path):
    time.sleep(0.03)
    address = env["AWS_ENDPOINT_URL"].removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request(method, f"/bench{path}")
        reply = connection.getresponse()
        return reply.status, reply.read()


@contextlib.contextmanager
def warm_server():
    with tempfile.TemporaryDirectory(dir=TARGET) as name, s3_server(Path(name)) as env:
        # It takes seconds to allot the bucket's seven volumes, and a write may wait for that.
        (first := Path(name, "first")).write_bytes(os.urandom(1 << 20))
        put = [*RCLONE, "copy", "--ignore-times", first, "s3:bench"]

        def has_volumes():
            subprocess.run(put, env=env, check=True)
            return Path(name, "log").read_bytes().count(b" collection:bench replicaPlacement") >= 7

        until(has_volumes)
        yield env


def to_the_bucket(layout, env):
    return saved(layout, "--checkpoint-copies", "0", "--checkpoint-url", "s3://bench/run", **env)


def uploaded(fleet, env, name):
    return resumed(
        fleet, lambda: until(lambda: answer(env, "HEAD", f"/run/{name}/part-0.json")[0] == 200)
    )


def upload(layout):
    with warm_server() as env, to_the_bucket(layout, env) as (fleet, first):
        ours, theirs = uploaded(fleet, env, first), []
        for number, options in enumerate(UPLOADING[layout]):
            places = [fleet.folder / "disk-0/out/data", f"s3:bench/rclone-{number}"]
            blind = ["--no-check-dest", "--s3-no-head", "--s3-no-check-bucket"]
            theirs.append(rclone(fleet, ["copy", *places, *blind, *options.split()], env))
        rows = {
            "Upload": (ours, theirs),
            "Upload unchanged": (uploaded(fleet, env, save(fleet, 1)), []),
        }
        if layout == SMALL:
            _, _, memory = uploaded(fleet, env, save(fleet, 2))
            listing, before = (
                f"?list-type=2&max-keys=1&prefix=run/{first}/part-0/data/",
                fleet.agents[0].pid,
            )
            busy = cpu_seconds(before)
            seconds = timed(until, lambda: b"<Key>" not in answer(env, "GET", listing)[1])
            removal = ["delete", "s3:bench/rclone-0", "--checkers", "32"]
            rows["Remove"] = (
                (seconds, cpu_seconds(before) - busy, memory),
                [rclone(fleet, removal, env)],
            )
    return rows


def medians(samples):
    return [statistics.median(values) for values in zip(*samples)]


def beside_rclone():
    """Yields each kind of work, with our three figures, and rclone's if it has any."""
    for measure in (copy, upload):
        for name, layout in LAYOUTS.items():
            rounds = [measure(layout) for _ in range(ROUNDS)]
            for work in rounds[0]:
                ours, theirs = zip(*(rows[work] for rows in rounds))
                yield (
                    f"{work}, {name}",
                    medians(ours),
                    min(map(medians, zip(*theirs)), default=None),
                )


def through_failures():
    """The seconds with none and with 1% of the requests failing, how many failed, and peak MiB."""

    def sample(one_in):
        with warm_server() as env:
            with faulty_proxy(int(env["AWS_ENDPOINT_URL"].rpartition(":")[2]), one_in) as proxy:
                through = env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}"}
                with to_the_bucket((1, FAILING_GIB << 30), through) as (fleet, name):
                    seconds, _, memory = uploaded(fleet, env, name)
            return seconds, proxy.failures, memory

    # In turn, so that a drift of the machine meets both.
    sound, failing = map(medians, zip(*((sample(0), sample(100)) for _ in range(ROUNDS))))
    return sound[0], *failing

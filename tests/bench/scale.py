"""One coordinator with thousands of agents, which the swarm program plays on real connections."""

import contextlib
import json
import os
import resource
import socket
import statistics
import subprocess
import time

from fleet import PATIENCE, TARGET, cpu_seconds, free_port, resident_mib

SIZES = [int(size) for size in os.environ.get("BENCH_SIZES", "1000,2000,5000,10000").split(",")]
# For the largest size. The others need only long enough to measure their CPU.
SOAK_SECONDS = int(os.environ.get("BENCH_SOAK", "300"))
IDLE_SECONDS, RESTARTS, JOINS = 10, 7, 3
COORDINATOR, SWARM = TARGET / "dist/coordinator", TARGET / "bench/swarm"


@contextlib.contextmanager
def running(*command):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env={}, text=True
    ) as it:
        try:
            yield it
        finally:
            it.kill()


def ask(process, word):
    print(word, file=process.stdin, flush=True)
    return float(process.stdout.readline())


@contextlib.contextmanager
def meeting(size, *server):
    """Gives the server, the agents and the address. The agents wait for the word to join."""
    address = ("127.0.0.1", free_port())
    text = "{}:{}".format(*address)
    with running(*server, text) as serving, running(SWARM, "agents", str(size), text) as agents:
        while serving.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(address) == 0:
                    break
        yield serving, agents, text


def repeated(process, word):
    """Apart by more than a heartbeat, so that they meet the heartbeats as a real one would."""
    return statistics.median((time.sleep(2.3), ask(process, word))[1] for _ in range(RESTARTS))


def measure(size):
    real = (COORDINATOR, "--http", "127.0.0.1:0", "--listen")
    joins = []
    for _ in range(JOINS - 1):
        with meeting(size, *real) as (_, agents, _):
            joins.append(ask(agents, "join"))
    with meeting(size, *real) as (coordinator, agents, address):
        joins.append(ask(agents, "join"))
        restart = repeated(agents, "fail")
        time.sleep(1)
        seconds, before = (
            SOAK_SECONDS if size == SIZES[-1] else IDLE_SECONDS,
            cpu_seconds(coordinator.pid),
        )
        time.sleep(seconds)
        cpu, memory = (
            1000 * (cpu_seconds(coordinator.pid) - before) / seconds,
            resident_mib(coordinator.pid),
        )
        status = [COORDINATOR, "status", "swarm", "--json", "--machine=0", "--coordinator", address]
        known = json.loads(subprocess.check_output(status, env={}))
        counts, stragglers = known["failure_counts"], [it["rank"] for it in known["stragglers"]]
        assert stragglers == [8 * (size - 1)], f"with {size} agents, {stragglers} were stragglers"
        assert counts == {"killed": RESTARTS}, f"with {size} agents, the causes were {counts}"
        print("stall", file=agents.stdin, flush=True)
        stalled = time.monotonic()
        while known["stall"] is None and time.monotonic() < stalled + PATIENCE:
            time.sleep(1)
            known = json.loads(subprocess.check_output(status, env={}))
        named = time.monotonic() - stalled
        assert known["stall"] and known["stall"]["rank"] == 1, f"the stall was {known['stall']}"
        dropped = ask(agents, "dropped")
    with meeting(size, SWARM, "bare", str(size)) as (server, agents, _):
        print("attend", file=agents.stdin, flush=True)
        bare_round = repeated(server, "round")
    return {
        "Join (s)": statistics.median(joins),
        "Restart (s)": restart,
        "Bare gRPC round (s)": bare_round,
        "Idle CPU (millicores)": cpu,
        "Resident (MiB)": memory,
        "A stuck rank named (s)": named,
        "Streams dropped": dropped,
    }


def scale():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return {size: measure(size) for size in SIZES}


def plot(results):
    """Each cost against the smallest job's, as SVG."""
    sizes, colours = list(results), ["#2f6fde", "#dc4446", "#9aa4b5", "#2f9e63", "#9b4fd8"]
    first, growth = results[sizes[0]], sizes[-1] / sizes[0]
    names = [name for name in first if first[name] > 0][: len(colours)]
    top = max(
        1.2 * growth, *(results[size][name] / first[name] for size in sizes for name in names)
    )

    def point(size, ratio):
        return 50 + 400 * size / sizes[-1], 270 - 240 * ratio / top

    def text(x, y, words, more=""):
        return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'

    def line(points, more):
        return '<polyline fill="none" points="{}" {}/>'.format(
            " ".join(f"{x:.0f},{y:.0f}" for x, y in points), more
        )

    parts = [
        '<rect width="680" height="310" fill="#fff"/>',
        text(50, 18, f"Cost, as a multiple of that at {sizes[0]:,} agents"),
    ]
    for ratio in range(0, int(top) + 1, 2):
        parts += [line([point(0, ratio), point(sizes[-1], ratio)], 'stroke="#e4e7ec"')]
        parts += [text(42, point(0, ratio)[1] + 4, f"{ratio}x", 'text-anchor="end"')]
    parts += [
        text(point(size, 0)[0], 290, f"{size / 1000:g}k", 'text-anchor="middle"') for size in sizes
    ]
    parts += [
        line([point(0, 0), point(sizes[-1], growth)], 'stroke="#333" stroke-dasharray="4"'),
        text(470, 50, "- - in proportion"),
    ]
    for index, (name, colour) in enumerate(zip(names, colours)):
        points = [point(size, results[size][name] / first[name]) for size in sizes]
        label = f"{name.split(' (')[0]}: {results[sizes[-1]][name] / first[name]:.1f}x"
        parts += [
            line(points, f'stroke="{colour}" stroke-width="2"'),
            text(470, 74 + 22 * index, label, f'fill="{colour}"'),
        ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="680" height="310" '
    head += 'font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>", ""])

"""DGL, JAX and Keras, beside the same job killed whole and started again at once, by hand."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

from fleet import HERE, PYTHON, TARGET, Fleet, bare, free_port, paceline
from rows import median_of_rounds, timed

DGL, WORKER = TARGET / "python/dgl/bin/python3", HERE / "other_frameworks.py"
QUIET = {"JAX_PLATFORMS": "cpu", "DGLBACKEND": "pytorch", "NO_GCE_CHECK": "true"}
# The nodes, and the features of each.
GRAPHS = {"a toy graph": (4000, 16), "a graph of 8 GB": (1_000_000, 2000)}
# A kill would leave the partition in the machine's own /dev/shm.
OWN_MEMORY = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    *('mount -t tmpfs none /dev/shm && exec "$@"', "sh"),
]
# What DGL's launch.py runs on a machine, without its ssh.
LAUNCH = """
export DGL_DIST_MODE=distributed DGL_NUM_SERVER=1 DGL_NUM_CLIENT=1 DGL_NUM_SAMPLER=0 DGL_GROUP_ID=0
export DGL_IP_CONFIG=ip_config.txt DGL_GRAPH_FORMAT=csc
echo 127.0.0.1 $1 > $DGL_IP_CONFIG
DGL_ROLE=server DGL_SERVER_ID=0 "$3" "$4" "$5" &
DGL_ROLE=client "$3" -m torch.distributed.run --master_addr 127.0.0.1 --master_port $2 "$4" "$5"
"""


def kill(fleet):
    os.kill(fleet.workers[fleet.machines - 1][0], signal.SIGKILL)


def start_again(fleet):
    for machine in list(fleet.agents):
        fleet.destroy(machine)
    fleet.start()


def recovery(fleet, fault, parked=0):
    with fleet:
        fleet.start()
        fleet.await_all()

        def sample():
            if parked:
                fleet.await_parked(parked)
            fleet.settle(1.5)
            return timed(lambda: (fault(fleet), fleet.await_all()))

        return median_of_rounds(sample)


def of_dgl(name, folder):
    subprocess.run(
        [DGL, WORKER, "make_graph", folder, *map(str, GRAPHS[name])],
        env=QUIET | {"HOME": folder},
        check=True,
        stdout=subprocess.DEVNULL,
    )

    def fleet(launcher):
        def apart(*place):
            return [*OWN_MEMORY, *launcher(*place)]

        config = str(Path(folder, "graph.json"))
        return Fleet(apart, 1, 1, [DGL, WORKER, "with_dgl"], DGL_CONF_PATH=config, **QUIET)

    def by_hand(fleet, _):
        return ["sh", "-c", LAUNCH, "sh", str(free_port()), str(free_port()), *fleet.worker]

    options = "--dgl-port-base", str(free_port())
    return (
        recovery(fleet(paceline(*options, "--warm", "auto")), kill, 2),
        recovery(fleet(paceline(*options)), kill),
        recovery(fleet(by_hand), start_again),
    )


def fleets(framework, is_warm=True, **variables):
    machines, options = (2, ["--framework", "jax"]) if framework == "jax" else (1, [])
    job = machines, 1, [PYTHON, WORKER, f"with_{framework}"]
    warm = ["--warm", "auto"] if framework == "jax" else ["--auto-resume"]
    if is_warm:
        yield Fleet(paceline(*options, *warm), *job, **QUIET, **variables)
    yield Fleet(paceline(*options), *job, **QUIET, **variables)
    yield Fleet(bare, *job, BENCH_PORT=str(free_port()), **QUIET, **variables)


def microseconds(fleet):
    with fleet:
        fleet.start()
        fleet.await_all()
        fleet.await_all()
        return 1000 * median_of_rounds(lambda: timed(fleet.await_all))


def frameworks():
    """Each row has the figures with warm restarts, with no flag, and by hand."""
    for name in GRAPHS:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            yield f"DGL on {name}, from a kill to the next step (s)", of_dgl(name, folder)
    for name, framework in ("JAX on 2 machines", "jax"), ("Keras", "keras"):
        warm, cold, alone = fleets(framework)
        times = recovery(warm, kill, warm.machines), recovery(cold, kill)
        yield f"{name}, from a kill to the next step (s)", (*times, recovery(alone, start_again))
        busy = fleets(framework, BENCH_BUSY="1", is_warm=False)
        yield f"{name}, a quick step (µs)", [None, *map(microseconds, busy)]

"""Starts a job under any of the launchers, and hears from its workers."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = HERE.parent.parent / "target"
AGENT = TARGET / "dist/agent"
PYTHON = TARGET / "python/recent/bin/python3"
NVRX = TARGET / "python/nvrx"
FT_LAUNCHER = NVRX / "bin/python3", "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"
SHELL, GLOO = ["/bin/sh", str(HERE / "worker.sh")], [str(PYTHON), str(HERE / "gloo.py")]
PATIENCE = 90

# It reports as a worker does once torch is imported, and launches when the gate opens.
PRELOADED = """
import os, torch.distributed.run
with open(os.environ["BENCH"] + "/reports", "w") as reports:
    reports.write(f"{os.getpid()} {os.getpid()} 0\\n")
open(os.environ["BENCH"] + "/gate", "rb", buffering=0).read(1)
torch.distributed.run.main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def paceline(*options):
    def command(fleet, machine):
        place = (
            f"--machines {fleet.machines} --machine-id {machine} --leader 127.0.0.1:{fleet.port}"
        )
        rest = f"--procs {fleet.procs} --max-restarts 1000 --state-dir {fleet.state_dir(machine)}"
        return [AGENT, "run", *place.split(), *rest.split(), *options, "--", *fleet.worker]

    return command


def torchrun_static(*options, program=(PYTHON, "-m", "torch.distributed.run")):
    """Its best for a launch, and for an idle agent. It cannot restart across machines."""

    def command(fleet, machine):
        place = f"--nnodes {fleet.machines} --node-rank {machine} --master-addr 127.0.0.1"
        rest = f"--master-port {fleet.port} --nproc-per-node {fleet.procs} --local-addr 127.0.0.1"
        return [*program, *place.split(), *rest.split(), *options, "--no-python", *fleet.worker]

    return command


def c10d(*program):
    """The best for a recovery."""

    def command(fleet, machine):
        conf = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
        place = (
            f"--nnodes {fleet.machines} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{fleet.port}"
        )
        rest = f"--nproc-per-node {fleet.procs} --max-restarts 1000 --monitor-interval 0.01"
        own = f"--rdzv-id bench --local-addr 127.0.0.{machine + 1}"
        own += f" --rdzv-conf {conf},is_host={int(machine == 0)}"
        return [*program, *place.split(), *rest.split(), *own.split(), "--no-python", *fleet.worker]

    return command


class Fleet:
    def __init__(self, launcher, machines, procs, worker=SHELL, stdout=None, **variables):
        self.launcher, self.machines, self.procs, self.worker = launcher, machines, procs, worker
        self.scratch, self.port = tempfile.TemporaryDirectory(prefix="bench-"), free_port()
        self.folder = Path(self.scratch.name)
        self.pipes = {}
        for name in ["reports", "gate", "never"]:
            os.mkfifo(self.folder / name)
            self.pipes[name] = os.open(self.folder / name, os.O_RDWR)
        self.log = (self.folder / "log").open("wb")
        self.stdout = self.log if stdout is None else stdout
        self.env = {
            "PATH": "/usr/bin:/bin",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **dict.fromkeys(["BENCH", "HOME", "TMPDIR"], str(self.folder)),
            **variables,
        }
        self.agents, self.workers, self.unread = {}, {}, b""

    def state_dir(self, machine):
        return self.folder / f"state-{machine}"

    def start(self, *machines):
        for machine in machines or range(self.machines):
            self.agents[machine] = subprocess.Popen(
                self.launcher(self, machine),
                env={"RANK": str(machine), **self.env} if self.launcher is bare else self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=self.stdout,
                stderr=self.log,
                start_new_session=True,
            )

    def reports(self, patience):
        """Each is a rank, a pid and its parent's."""
        if not select.select([self.pipes["reports"]], [], [], patience)[0]:
            return []
        *lines, self.unread = (self.unread + os.read(self.pipes["reports"], 1 << 16)).split(b"\n")
        reports = [tuple(map(int, line.split())) for line in lines]
        self.workers.update({rank: (pid, parent) for rank, pid, parent in reports})
        return reports

    def await_all(self, count=None):
        """Waits until every rank has started anew."""
        heard, deadline = set(), time.monotonic() + PATIENCE
        while len(heard) < (count or self.machines * self.procs):
            if time.monotonic() > deadline:
                raise TimeoutError((self.folder / "log").read_text(errors="replace")[-3000:])
            heard.update(rank for rank, _, _ in self.reports(1))

    def settle(self, seconds):
        while self.reports(seconds):
            pass

    def open_gate(self, count):
        os.write(self.pipes["gate"], b"\n" * count)

    def workers_of(self, machine):
        return [pid for pid, parent in self.workers.values() if parent == self.agents[machine].pid]

    def status(self, machine, *options):
        ask = [AGENT, "status", "--json", *options, "--state-dir", self.state_dir(machine)]
        return json.loads(subprocess.check_output(ask))

    def parked(self, state="parked"):
        """Paceline's interpreters in this state, from each agent's own knowledge."""
        answers = [self.status(machine, "--local") for machine in self.agents]
        processes = [
            process for answer in answers for process in answer["machines"][0]["processes"]
        ]
        return [process for process in processes if process["state"] == state]

    def await_parked(self, count=None):
        deadline = time.monotonic() + PATIENCE
        while len(self.parked()) < (count or len(self.agents) * self.procs):
            if time.monotonic() > deadline:
                raise TimeoutError((self.folder / "log").read_text(errors="replace")[-3000:])
            time.sleep(0.5)

    def destroy(self, machine):
        """As when its pod goes: the agent and all its descendants, at once."""
        agent = self.agents.pop(machine)
        for pid in family(agent.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        agent.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for agent in self.agents.values():
            agent.send_signal(signal.SIGSTOP)
        for machine in list(self.agents):
            self.destroy(machine)
        for pipe in self.pipes.values():
            os.close(pipe)
        self.log.close()
        self.scratch.cleanup()


def bare(fleet, _):
    """No launcher: each machine is one worker."""
    return fleet.worker


def family(pid):
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return [pid, *(descendant for child in children for descendant in family(child))]


def resident_mib(pid):
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )


def cpu_seconds(pid):
    """The process's own clock, which is exact and counts threads that have ended."""
    return time.clock_gettime((~pid << 3) | 2)

"""One Trainer script through one schedule of faults, under each launcher.

BENCH_SAVE_STEPS scales the schedule, and BENCH_LAUNCHERS chooses some, as in `paceline,spare`.
"""

import itertools
import math
import os
import shutil
import signal
import statistics
import time
from dataclasses import dataclass

from fleet import AGENT, FT_LAUNCHER, HERE, NVRX, PATIENCE, PYTHON, TARGET, Fleet, c10d, family
from rows import RECOVERING

# Trainer's default.
INTERVAL = int(os.environ.get("BENCH_SAVE_STEPS", "500"))
WORKER = [str(PYTHON), str(HERE / "gpt.py")]
# In intervals: where each kind's stretch of the run ends, and its faults. The first has none.
SCHEDULE = {
    "none": (1, []),
    "kill": (2, [1.25, 1.75]),
    "preemption": (3, [2.25, 2.75]),
    "hang": (3.5, [3.42]),
    "lost machine": (3.98, [3.58]),
    "kill during a save": (4.06, [4]),
}
STEPS = round(max(end for end, _ in SCHEDULE.values()) * INTERVAL)
# Seconds with no step. torchrun needs 20 to notice a hang, 30 to kill the rank, and a cold start.
GIVE_UP_AFTER = 100
OURS = "--auto-resume --save-every auto --warm auto --hang-timeout 20s --checkpoint-dir out"

# A peer's next pod has imported its launcher beforehand, as one that waits in the rendezvous has.
GATED = """
import os, sys, time, importlib
launcher = importlib.import_module(sys.argv.pop(1))
while not os.path.exists(os.environ["BENCH"] + "/gate-" + str(os.getpid())):
    time.sleep(0.01)
launcher.main()
"""


def ours(spares):
    disks = itertools.count()

    def command(fleet, machine):
        disk = fleet.folder / f"disk-{machine}"
        if disk.exists():
            disk.rename(fleet.folder / f"lost-{next(disks)}")
        disk.mkdir()
        place = f"--machines 2 --machine-id {machine} --leader 127.0.0.1:{fleet.port}"
        place += f" --spares {spares}"
        rest = f"--max-restarts 1000 --state-dir {fleet.state_dir(machine)} --workdir {disk}"
        options = [*place.split(), *rest.split(), *OURS.split()]
        return [AGENT, "run", *options, "--", *fleet.worker]

    return command


@dataclass
class Launcher:
    command: object
    variables: dict
    has_spare: bool = False
    is_peer: bool = False


def peer(module, python, **variables):
    # torchrun heeds this when it is told to stop. At a restart it always waits 30 s.
    variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "2"
    return Launcher(c10d(python, "-c", GATED, module), variables, is_peer=True)


def launchers():
    token = {"PACELINE_TOKEN": "bench"}
    found = {
        "spare": Launcher(ours(1), token, has_spare=True),
        "paceline": Launcher(ours(0), token),
        "torchrun": peer("torch.distributed.run", PYTHON, **RECOVERING),
    }
    if (NVRX / ".recipe").exists():
        found["ft_launcher"] = peer(FT_LAUNCHER[2], FT_LAUNCHER[0])
    chosen = os.environ.get("BENCH_LAUNCHERS", ",".join(found)).split(",")
    return {name: found[name] for name in chosen}


class Run:
    def __init__(self, fleet, launcher):
        self.fleet, self.launcher = fleet, launcher
        self.logs = [(fleet.folder / f"steps-{rank}").open("w+") for rank in (0, 1)]
        # Rank 0's steps, each with its time, and each rank's latest pid.
        self.steps, self.pids, self.highest = [], {}, 0
        self.progressed = time.monotonic()
        self.paused = 0
        fleet.start()
        if launcher.is_peer:
            self.open_gates()

    def open_gates(self):
        for agent in self.fleet.agents.values():
            (self.fleet.folder / f"gate-{agent.pid}").touch()

    def prepare_next_pod(self):
        agents, member = self.fleet.agents, self.fleet.agents[1]
        self.fleet.start(1)
        agents[f"next-{agents[1].pid}"], agents[1] = agents[1], member

    def read_steps(self):
        for rank, log in enumerate(self.logs):
            for number, at, pid in map(str.split, log.readlines()):
                self.pids[rank], self.progressed = int(pid), time.monotonic()
                if rank == 0:
                    self.steps.append((int(number), float(at) - self.paused))
                    self.highest = max(self.highest, int(number))

    def reach(self, step):
        while self.highest < step:
            time.sleep(0.02)
            self.read_steps()
            if time.monotonic() > self.progressed + GIVE_UP_AFTER:
                raise TimeoutError

    def add_spare(self, machine):
        """It would have cores of its own, so the training and its clock stand still meanwhile."""
        self.reach(self.highest + 4)
        for pid in self.pids.values():
            os.kill(pid, signal.SIGSTOP)
        began = time.monotonic()
        self.fleet.start(machine)
        while not self.is_parked(machine):
            assert time.monotonic() < began + PATIENCE
        self.read_steps()
        self.paused += time.monotonic() - began
        for pid in self.pids.values():
            os.kill(pid, signal.SIGCONT)

    def is_parked(self, machine):
        time.sleep(0.2)
        processes = self.fleet.status(machine, "--local")["machines"][0]["processes"]
        return any(it["state"] == "parked" for it in processes)

    def machine_of_rank_1(self):
        return next(
            it for it, agent in self.fleet.agents.items() if self.pids[1] in family(agent.pid)
        )

    def replace(self, machine):
        agents = self.fleet.agents
        if not self.launcher.is_peer:
            return self.fleet.start(machine)
        agents[machine] = agents.pop(next(it for it in agents if isinstance(it, str)))
        (self.fleet.folder / f"gate-{agents[machine].pid}").touch()

    def suffer(self, kind, step):
        fleet = self.fleet
        if kind == "kill":
            os.kill(self.pids[1], signal.SIGKILL)
        elif kind == "hang":
            os.kill(self.pids[1], signal.SIGSTOP)
        elif kind == "kill during a save":
            while not any(fleet.folder.glob(f"**/out/checkpoint-{step}/model.safetensors")):
                time.sleep(0.001)
            os.kill(self.pids[0], signal.SIGKILL)
        elif kind == "preemption":
            machine = self.machine_of_rank_1()
            fleet.agents[machine].terminate()
            fleet.agents.pop(machine).wait()
            (self.add_spare if self.launcher.has_spare else self.replace)(machine)
        else:
            machine = self.machine_of_rank_1()
            fleet.destroy(machine)
            self.replace(machine)

    def end(self):
        """The weights, if the job succeeds."""
        if self.fleet.agents[0].wait(PATIENCE) == 0:
            count, digest = (self.fleet.folder / "weights-0").read_text().split()
            assert int(count) >= 10_000_000
            return digest


@dataclass
class Result:
    steps: list
    weights: object

    def reached_at(self, intervals):
        step = round(intervals * INTERVAL)
        return next((at for number, at in self.steps if number == step), None)

    def step_time(self, since=-math.inf, until=math.inf):
        times = [at for _, at in self.steps if since <= at <= until]
        return statistics.median(b - a for a, b in itertools.pairwise(times))

    def setback(self, moment):
        """How long the job made no new step after this fault, which a drift hardly changes."""
        times = [self.reached_at(moment + ahead / INTERVAL) for ahead in range(-1, 4)]
        if None not in times:
            return max(b - a for a, b in itertools.pairwise(times)) - self.step_time()

    def excess(self, start, end):
        """The time of this stretch, less what its steps take at its own pace, as that drifts."""
        since, until = self.reached_at(start), self.reached_at(end)
        if until is not None:
            return until - since - (end - start) * INTERVAL * self.step_time(since, until)


def run(name, launcher, has_faults=True):
    scale = {"BENCH_STEPS": str(STEPS), "BENCH_SAVE_STEPS": str(INTERVAL)}
    with Fleet(launcher.command, 2, 1, WORKER, **scale, **launcher.variables) as fleet:
        job, weights = Run(fleet, launcher), None
        replacements = len(SCHEDULE["preemption"][1] + SCHEDULE["lost machine"][1])
        for _ in range(replacements if launcher.is_peer and has_faults else 0):
            job.prepare_next_pod()
        try:
            if launcher.has_spare:
                job.add_spare(2)
            for kind, (_, moments) in SCHEDULE.items() if has_faults else []:
                for step in (round(it * INTERVAL) for it in moments):
                    job.reach(step)
                    job.suffer(kind, step)
            job.reach(STEPS)
            weights = job.end()
        except TimeoutError:
            pass
        (TARGET / "bench").mkdir(exist_ok=True)
        for file in ["log", "steps-0"]:
            shutil.copy(fleet.folder / file, TARGET / f"bench/faults-{name}-{file}")
        return Result(job.steps, weights)


def faults():
    """Yields each row's name, with its value for each launcher."""
    calm = run("undisturbed", peer("torch.distributed.run", PYTHON, **RECOVERING), has_faults=False)
    results = {name: run(name, launcher) for name, launcher in launchers().items()}
    yield "A step (s)", {name: it.step_time() for name, it in results.items()}
    first = 1 / INTERVAL
    starts = [first, *(end for end, _ in SCHEDULE.values())]
    for start, (kind, (end, moments)) in zip(starts, SCHEDULE.items()):
        excesses = {name: it.excess(start, end) for name, it in results.items()}
        lost = {
            name: (excess - calm.excess(start, end)) / max(1, len(moments))
            for name, excess in excesses.items()
            if excess is not None
        }
        yield f"Lost to a {kind} (s)" if moments else "Lost in an interval with no fault (s)", lost
        for moment in moments:
            setbacks = {name: it.setback(moment) for name, it in results.items()}
            yield f"No new step after the one at step {round(moment * INTERVAL)} (s)", setbacks
    # Up to the last fault, which not every launcher outlives.
    end = starts[-2]
    through = {name: it for name, it in results.items() if it.reached_at(end)}

    def redone(it):
        return sum(at <= it.reached_at(end) for _, at in it.steps) - round(end * INTERVAL)

    def goodput(it):
        took = it.reached_at(end) - it.reached_at(first)
        stretches = itertools.pairwise(starts[:-1])
        return 100 * (1 - sum(it.excess(*one) - calm.excess(*one) for one in stretches) / took)

    yield "Steps redone before the last fault", {name: redone(it) for name, it in through.items()}
    yield "Goodput until then (%)", {name: goodput(it) for name, it in through.items()}
    yield "It finished", {name: it.weights is not None for name, it in results.items()}
    yield (
        "Its weights are an undisturbed run's",
        {name: it.weights == calm.weights for name, it in results.items() if it.weights},
    )

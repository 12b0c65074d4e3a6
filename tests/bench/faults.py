"""Each workload through one schedule of faults, under each launcher.

BENCH_WORKLOADS and BENCH_LAUNCHERS choose some, as in `trainer,loop` and `paceline,tuned`.
"""

import itertools
import math
import os
import shutil
import signal
import statistics
import time
from dataclasses import dataclass
from functools import partial

from fleet import AGENT, FT_LAUNCHER, HERE, NVRX, PATIENCE, PYTHON, TARGET, Fleet, c10d, family
from rows import RECOVERING
from training import covered_step

# In intervals: where each kind's stretch of the run ends, and its faults. The first has none.
EVERY_KIND = {
    "none": (0.6, []),
    "kill": (1.6, [0.75, 1.25]),
    "preemption": (2.6, [1.75, 2.25]),
    "lost machine": (3.1, [2.7]),
    "hang": (3.6, [3.3]),
    "kill during a save": (4.06, [4]),
}
KILLS = dict(itertools.islice(EVERY_KIND.items(), 2))
PREEMPTIONS = {"none": (0.6, []), "preemption": KILLS["kill"]}
# Seconds with no step. torchrun needs 20 to notice a hang, 30 to kill the rank, and a cold start.
GIVE_UP_AFTER, SOONER = 100, 30
OURS = "--auto-resume --hang-timeout 20s --checkpoint-dir out"
DAY, BETWEEN_FAULTS = 24 * 3600, 3 * 3600


@dataclass
class Workload:
    script: str
    # The steps between the untuned script's saves, and so twice those between two faults.
    interval: int
    schedule: dict
    launchers: str
    variables: dict


WORKLOADS = {
    # 500 is Trainer's default.
    "trainer": Workload("gpt.py", 500, EVERY_KIND, "spare,paceline,tuned,torchrun,ft_launcher", {}),
    "jit": Workload("gpt.py", 500, PREEMPTIONS, "jit-one,jit-all", {}),
    "large": Workload("gpt.py", 60, KILLS, "paceline,tuned", {"BENCH_LAYERS": "21"}),
    "loop": Workload("plain.py", 500, KILLS, "paceline,tuned", {}),
    "fsdp2": Workload("plain.py", 300, KILLS, "paceline,tuned", {"BENCH_FSDP": "1"}),
}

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
    is_tuned: bool = False
    # The machines that a preemption takes.
    preempted: tuple = (1,)


def peer(module, python, variables, **more):
    # torchrun heeds this when it is told to stop. At a restart it always waits 30 s.
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2", **variables}
    return Launcher(c10d(python, "-c", GATED, module), variables, is_peer=True, **more)


def launchers():
    token = {"PACELINE_TOKEN": "bench"}
    torchrun = partial(peer, "torch.distributed.run", PYTHON)
    jit = RECOVERING | {"BENCH_JIT": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "30"}
    found = {
        "spare": Launcher(ours(1), token, has_spare=True),
        "paceline": Launcher(ours(0), token),
        "torchrun": torchrun(RECOVERING),
        "tuned": torchrun(RECOVERING, is_tuned=True),
        "jit-one": torchrun(jit, is_tuned=True),
        # With a notice on every machine, it needs no other save.
        "jit-all": torchrun(jit, preempted=(0, 1)),
    }
    if (NVRX / ".recipe").exists():
        found["ft_launcher"] = peer(FT_LAUNCHER[2], FT_LAUNCHER[0], {}, is_tuned=True)
    return found


class Run:
    def __init__(self, fleet, launcher):
        self.fleet, self.launcher = fleet, launcher
        self.logs = [(fleet.folder / f"steps-{rank}").open("w+") for rank in (0, 1)]
        # Rank 0's steps, each with its time, and each rank's latest pid.
        self.steps, self.pids, self.highest = [], {}, 0
        self.progressed = time.monotonic()
        self.paused, self.patience = 0, GIVE_UP_AFTER
        fleet.start()
        if launcher.is_peer:
            self.open_gates()

    def open_gates(self):
        for agent in self.fleet.agents.values():
            (self.fleet.folder / f"gate-{agent.pid}").touch()

    def prepare_next_pod(self, machine):
        agents, member = self.fleet.agents, self.fleet.agents[machine]
        self.fleet.start(machine)
        agents[f"next-{machine}-{agents[machine].pid}"], agents[machine] = agents[machine], member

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
            if time.monotonic() > self.progressed + self.patience:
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
        agents[machine] = agents.pop(
            next(it for it in agents if str(it).startswith(f"next-{machine}-"))
        )
        (self.fleet.folder / f"gate-{agents[machine].pid}").touch()

    def suffer(self, kind, step):
        fleet, self.patience = self.fleet, SOONER if kind == "kill during a save" else GIVE_UP_AFTER
        if kind == "kill":
            os.kill(self.pids[1], signal.SIGKILL)
        elif kind == "hang":
            os.kill(self.pids[1], signal.SIGSTOP)
        elif kind == "kill during a save":
            while not any(fleet.folder.glob(f"**/out/checkpoint-{step}/model.safetensors")):
                time.sleep(0.001)
            os.kill(self.pids[0], signal.SIGKILL)
        elif kind == "preemption":
            machines = (
                self.launcher.preempted if self.launcher.is_peer else [self.machine_of_rank_1()]
            )
            for machine in machines:
                fleet.agents[machine].terminate()
            for machine in machines:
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

    def reached_at(self, step):
        return next((at for number, at in self.steps if number == round(step)), None)

    def step_time(self, since=-math.inf, until=math.inf):
        times = [at for _, at in self.steps if since <= at <= until]
        return statistics.median(b - a for a, b in itertools.pairwise(times))

    def setback(self, start, end, count):
        """The mean of the longest waits for a new step, which a drift hardly changes."""
        times = [self.reached_at(step) for step in range(round(start), round(end) + 1)]
        if None not in times:
            waits = sorted(b - a for a, b in itertools.pairwise(times))
            return statistics.mean(waits[-count:]) - statistics.median(waits)

    def redone(self, start, end):
        since, until = self.reached_at(start), self.reached_at(end)
        return sum(since < at <= until for _, at in self.steps) - (round(end) - round(start))

    def excess(self, start, end):
        """The time of this stretch, less what its steps take at its own pace, as that drifts."""
        since, until = self.reached_at(start), self.reached_at(end)
        if until is not None:
            return until - since - (round(end) - round(start)) * self.step_time(since, until)


def last_step(workload):
    return round(max(end for end, _ in workload.schedule.values()) * workload.interval)


def faults_of(workload, every):
    """Each with its step. On average they come half-way between two saves, whatever `every` is."""
    for kind, (_, moments) in workload.schedule.items():
        for moment, phase in zip(moments, [0.75, 0.25] if len(moments) == 2 else [0.5]):
            step = moment * workload.interval
            if kind == "kill during a save":
                yield kind, round(step / every) * every
            elif every == workload.interval:
                yield kind, round(step)
            else:
                yield kind, round((round(step / every - phase) + phase) * every)


def run(name, workload, launcher, every, probes=0):
    """With `probes` it has no fault, and saves only in so many intervals after its last step."""
    after = last_step(workload) if probes else 0
    steps = last_step(workload) + (probes + 1) * every * bool(probes)
    scale = {"BENCH_STEPS": steps, "BENCH_SAVE_STEPS": every, "BENCH_SAVE_AFTER": after}
    variables = {it: str(scale[it]) for it in scale} | workload.variables | launcher.variables
    faults = [] if probes else list(faults_of(workload, every))
    with Fleet(launcher.command, 2, 1, [PYTHON, HERE / workload.script], **variables) as fleet:
        job, weights = Run(fleet, launcher), None
        for kind, _ in faults if launcher.is_peer else []:
            for machine in launcher.preempted if kind in ("preemption", "lost machine") else []:
                job.prepare_next_pod(machine)
        try:
            if launcher.has_spare:
                job.add_spare(2)
            for kind, step in faults:
                job.reach(step)
                job.suffer(kind, step)
            job.reach(steps)
            weights = job.end()
        except TimeoutError:
            pass
        (TARGET / "bench").mkdir(exist_ok=True)
        for file in ["log", "steps-0"]:
            shutil.copy(fleet.folder / file, TARGET / f"bench/faults-{name}-{file}")
        return Result(job.steps, weights)


def undisturbed(name, workload):
    """Gives the run, and what a save costs."""
    every, end = max(10, workload.interval // 25), last_step(workload)
    calm = run(f"{name}-undisturbed", workload, launchers()["torchrun"], every, probes=3)
    first = (end // every + 1) * every
    step = calm.step_time(until=calm.reached_at(end))
    windows = [(it - 1, it + every - 1) for it in range(first, first + 3 * every, every)]
    # A save in the background slows the steps after it, so they are compared with earlier ones.
    took = statistics.median(calm.reached_at(b) - calm.reached_at(a) for a, b in windows)
    assert took > every * step, "the machine's drift hides what a save costs"
    return calm, took - every * step


def in_a_day(launcher, save, restart, has_survivors):
    """A model: the seconds lost at one fault in three hours, with the saves that this calls for."""
    if launcher != "tuned" and has_survivors:
        # The interval follows a prior of a week, and a fault repeats no step.
        return (
            DAY * save / math.sqrt(2 * save * (7 * DAY + DAY / 2)) + DAY / BETWEEN_FAULTS * restart
        )
    interval = math.sqrt(2 * save * BETWEEN_FAULTS)
    return DAY * save / interval + DAY / BETWEEN_FAULTS * (restart + interval / 2)


def chosen(variable, names):
    return [it for it in names if it in os.environ.get(variable, it).split(",")]


def faults(name):
    """Yields each row's name, with its value for each launcher."""
    workload, known = WORKLOADS[name], launchers()
    (calm, save), interval = undisturbed(name, workload), workload.interval
    # Young and Daly's interval, for the rate of this schedule's faults.
    tuned = max(2, round(math.sqrt(2 * save * interval / 2 / calm.step_time())))
    names = [it for it in chosen("BENCH_LAUNCHERS", workload.launchers.split(",")) if it in known]
    every = {it: tuned if known[it].is_tuned else interval for it in names}
    results = {it: run(f"{name}-{it}", workload, known[it], every[it]) for it in names}
    yield "A step (s)", {it: result.step_time() for it, result in results.items()}
    yield "The script's steps between saves", every
    yield "A save (s)", dict.fromkeys(names, save)
    starts = [1, *(end * interval for end, _ in workload.schedule.values())]
    for start, end, (kind, (_, moments)) in zip(starts, starts[1:], workload.schedule.items()):
        excesses = {it: result.excess(start, end) for it, result in results.items()}
        lost = {
            it: (excess - calm.excess(start, end)) / max(1, len(moments))
            for it, excess in excesses.items()
            if excess is not None
        }
        yield f"Lost to a {kind} (s)" if moments else "Lost before the first fault (s)", lost
        if moments:
            setbacks = {it: own.setback(start, end, len(moments)) for it, own in results.items()}
            yield "Of that, with no new step (s)", setbacks
        if kind == "kill":
            redone = {it: (own.redone(start, end) / len(moments)) for it, own in results.items()}
            yield "Steps made again", redone
            restarts = {it: setbacks[it] - redone[it] * results[it].step_time() for it in names}
            is_whole = "BENCH_FSDP" not in workload.variables
            days = {
                it: in_a_day(it, save, restarts[it], is_whole)
                for it in names
                if it in ("paceline", "spare", "tuned")
            }
            quick = covered_step("trainer" if workload.script == "gpt.py" else "loop")
            added = (quick["paceline"] - quick["torchrun"]) * DAY / calm.step_time()
            yield "Modelled: a day's saves and 8 kills (s)", days
            whole = {it: lost + added * (it != "tuned") for it, lost in days.items()}
            yield "Modelled: the same with what Paceline adds to each step (s)", whole
    yield "It finished", {it: result.weights is not None for it, result in results.items()}
    weights = {it: own.weights for it, own in results.items() if own.weights}
    if len(weights) > 1:
        yield "All end with the same weights", dict.fromkeys(weights, len({*weights.values()}) == 1)

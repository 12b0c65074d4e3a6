"""Saves each tenth step with one of writers.py. Arguments: the writer, and the script's traits.

The file `plan` has words that say what befalls this run:
  kill=STEP   in the first attempt, the last rank is killed in the midst of that save
  victim=...  `agent`: its agent is killed with it. `idle`: it is killed before its own save
  each=N      each attempt is killed N file operations further into a save than the last
  early=N     but the first is killed at that operation of the very first save
  hold=STEP   the first attempt stops for good once that step's checkpoint is safe
  needs=KEY   a checkpoint is safe once the status has that too
  rest=TIME   it rests so long after a save, and does not ask the status
"""

import ctypes
import hashlib
import json
import os
import pathlib
import subprocess
import sys
import time

import writers
from writers import RANK, RANKS

SCRATCH, ATTEMPT = pathlib.Path(os.environ["SCRATCH"]), int(os.environ["PACELINE_ATTEMPT"])
PLAN = dict(it.split("=") for it in (SCRATCH / "plan").read_text().split())
TRAITS = sys.argv[1:]
NEVER = 1 << 30
countdown, is_native, victim = (
    ctypes.c_int.in_dll(ctypes.CDLL(None), it) for it in ["countdown", "is_native", "other_victim"]
)
is_native.value = 1


def tree():
    """With the content of each file whose writer puts no date and no random id in it."""
    is_fixed = (".pkl", ".json", ".safetensors", ".npz", ".pt", ".yaml", "progress.txt", ".h5")
    paths = (it for it in pathlib.Path("out").rglob("*") if ".paceline" not in it.parts)
    return {
        str(it): it.name.endswith(is_fixed) and hashlib.md5(it.read_bytes()).hexdigest()
        for it in paths
        if "ocdbt" not in str(it) and it.parent.name != "d"
    }


def checkpoint():
    """The status of the last one, and two times between which it was made."""
    asked = time.monotonic()
    reply = subprocess.run([os.environ["AGENT"], "status", "--json"], capture_output=True)
    last = json.loads(reply.stdout or "{}").get("checkpoint") or {}
    age = last.get("age_seconds")
    return (last, 0, 0) if age is None else (last, asked - age, time.monotonic() - age)


class Script:
    def __init__(self):
        self.first, self.step, self.operations, self.optimizer = None, 0, 0, None
        self.last = 100_000 if "each" in PLAN else int(PLAN.get("last", 40))
        self.is_safe = False
        self.memory = SCRATCH / f"memory-{RANK}"
        self.known = json.loads(self.memory.read_text()) if self.memory.exists() else {}
        if "stepped" in TRAITS:
            import torch

            self.optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
        if "extras" in TRAITS and not os.path.exists("out/config.yaml"):
            os.makedirs("out", exist_ok=True)
            pathlib.Path("out/config.yaml").write_text("rate: 1\n")

    def remember(self, **facts):
        left, countdown.value = countdown.value, 0
        self.known.update(facts)
        self.memory.with_suffix(f".{RANK}").write_text(json.dumps(self.known))
        self.memory.with_suffix(f".{RANK}").replace(self.memory)
        countdown.value = left

    def attempt(self, load):
        try:
            return load()
        except Exception as error:
            subject = "WRONG: it" if self.known.get("whole") else "Its first save"
            print(f"{subject} does not load: {error!r}")
            raise

    def resume(self, load):
        whole, kept = self.known.get("whole", 0), self.known.get("kept", {})
        now = tree() if "each" in PLAN and RANK == 0 else kept
        if lost := [name for name, its in kept.items() if now.get(name) != its]:
            print(f"WRONG: it has lost {lost}")
        steps = self.attempt(load)
        if len(steps) > 1 or ("each" in PLAN and min(steps) < whole):
            print(f"WRONG: it resumes from {steps}, and has saved {whole}")
        self.first = self.step = min(steps)
        print(f"rank {RANK} resumed at {self.first}.")
        return self.first

    def work(self, until):
        while self.step < until:
            self.step += 1
            time.sleep(0.01)
            if self.optimizer:
                self.optimizer.step()
            if "extras" in TRAITS and RANK == 0:
                with open("out/progress.txt", "a") as file:
                    print(f"step {self.step}", file=file)

    def fatal_operation(self, step):
        if "early" in PLAN and ATTEMPT == 0:
            return int(PLAN["early"])
        # Every third attempt is killed in its first save.
        if "each" in PLAN and (self.is_safe or (ATTEMPT % 3 == 2 and self.first)):
            return self.known.get("at", 0) + int(PLAN["each"])
        is_due = ATTEMPT == 0 and PLAN.get("kill") == str(step) and RANK == RANKS - 1
        return is_due and self.operations // 2 + 1

    def before_save(self, step):
        self.before = None if "rest" in PLAN else checkpoint()
        self.fatal = self.fatal_operation(step)
        if "each" in PLAN:
            is_replaced = "rotates" in TRAITS or not {"numbered", "folders"} & set(TRAITS)
            stays = ("config.yaml", "progress.txt") if is_replaced else ""
            kept = {name: its for name, its in tree().items() if name.endswith(stays)}
            self.remember(kept=kept if self.fatal and RANK == 0 else {})
            if self.fatal and not ("early" in PLAN and ATTEMPT == 0):
                self.remember(at=self.fatal)
        if ATTEMPT == 0 and PLAN.get("kill") == str(step) and PLAN.get("needs") == "copies":
            # As the step's collective would. Their waits for the status have drawn them apart.
            (SCRATCH / f"ready-{RANK}").touch()
            while len(list(SCRATCH.glob("ready-*"))) < RANKS:
                time.sleep(0.005)
        if self.fatal and PLAN.get("victim") == "idle":
            # The others have their files on their disks by then, and go on to the next step.
            while not (SCRATCH / f"saved-0-{step}").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
        victim.value = os.getppid() if PLAN.get("victim") == "agent" else 0
        countdown.value = self.fatal if self.fatal and (RANK == 0 or "kill" in PLAN) else NEVER

    def has_saved(self, step):
        self.remember(whole=step)

    def after_save(self, step):
        self.operations, countdown.value = NEVER - countdown.value, 0
        (SCRATCH / f"saved-{RANK}-{step}").touch()
        if self.fatal and "each" in PLAN and not ("early" in PLAN and ATTEMPT == 0):
            print("it has outlived the countdown")
            sys.exit()
        self.remember(kept={})
        if "rest" in PLAN:
            print(f"after {step}: {sorted(tree().items())}")
            time.sleep(float(PLAN["rest"]))
            self.is_safe = True
        elif "json" in TRAITS and step == 10:
            # It may as well be the script's settings, until it is written again.
            time.sleep(0.3)
        elif step < self.last:
            self.work(step + 2)
            self.await_checkpoint()
            self.is_safe = True
        if ATTEMPT == 0 and PLAN.get("hold") == str(step):
            print("holding")
            time.sleep(600)

    def await_checkpoint(self):
        (before, _, made_by), pause = self.before, 0.03
        while True:
            time.sleep(pause := min(pause * 1.5, 0.5))
            last, made_after, _ = checkpoint()
            is_new = made_after > made_by + 0.02 or last.get("step", 0) > before.get("step", 0)
            if is_new and last.get(PLAN.get("needs"), True):
                return


getattr(writers, TRAITS[0].capitalize())(TRAITS).train(Script())

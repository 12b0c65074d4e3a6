"""Generated scripts, each killed at every file operation of one save in turn, by countdown.c.

Each attempt resumes the last case, judges what it found, and is killed in the next case. It adds
a line to `outcomes` for each. Arguments: the first seed, how many cases, and `flag` or `no-flag`.
"""

import ctypes
import glob
import hashlib
import json
import mmap
import os
import pathlib
import random
import shutil
import sys
import time
import warnings

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator

WRITERS = ["file", "pair", "folder", "renamed", "opened", "safetensors", "dcp", "accelerate"]
PAIRS = ["pair", "folder", "safetensors"]
FIRST, CASES, HAS_FLAG = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "flag"
SCRATCH = os.environ["SCRATCH"]
countdown = ctypes.c_int.in_dll(ctypes.CDLL(None), "countdown")
warnings.simplefilter("ignore")

# The memory of the test, which takes no file operation to change.
with open(f"{SCRATCH}/memory", "ab+") as file:
    file.truncate(1 << 16)
    memory = mmap.mmap(file.fileno(), 0)
known = json.loads(memory[:].partition(b"\0")[0] or "{}") or {"seed": FIRST, "at": 0, "done": 0}


def remember(**facts):
    known.update(facts)
    text = json.dumps(known).encode() + b"\0"
    memory[: len(text)] = text


def hashes(*tops):
    paths = (f"{folder}/{it}" for top in tops for folder, _, names in os.walk(top) for it in names)
    return {it: hashlib.md5(pathlib.Path(it).read_bytes()).hexdigest() for it in paths}


class Case:
    def __init__(self):
        seed, draw = known["seed"], random.Random(known["seed"])
        self.writer = WRITERS[seed % len(WRITERS)]
        # A mixed pair ends the job, which is slow to start again.
        one_in = 12 if self.writer in PAIRS and not HAS_FLAG else 2
        self.is_numbered = (seed + seed // len(WRITERS)) % one_in != 1
        self.saves = draw.choice([1, 2, 2, 3])
        self.rotation = draw.choice([None, None, "after", "before"]) if self.is_numbered else None
        self.parts = draw.sample(["model", "optimizer"], 2)
        # With digits in it, one case's checkpoints would be taken for the next one's predecessors.
        self.top = "out/" + "".join(chr(97 + int(it)) for it in f"{seed}{known['at']:03}")
        self.model = torch.nn.Linear(draw.choice([2, 200]), 20)
        self.model.register_buffer("step", torch.zeros(1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        if self.writer == "accelerate":
            self.accelerator = Accelerator(cpu=True)
            _, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)

    def may_fail(self):
        """Whether the script itself may have destroyed its only whole checkpoint."""
        overwrites = not self.is_numbered and self.writer in [*PAIRS, "opened"]
        if self.saves == 1:
            # Or it has left an empty file, which may as well be a checkpoint that it has destroyed.
            return self.writer == "opened"
        return self.rotation == "before" or (overwrites and not HAS_FLAG)

    def step(self):
        self.model(torch.ones(self.model.in_features)).sum().backward()
        self.optimizer.step()
        self.model.step += 1

    def steps(self):
        """Of the weights, and of the optimizer."""
        counts = [int(it["step"]) for it in self.optimizer.state.values()]
        return {int(self.model.step), *(counts or [0])}

    def state(self, *parts):
        return {it: getattr(self, it).state_dict() for it in parts}

    def restore(self, state):
        for part, its in state.items():
            getattr(self, part).load_state_dict(its)

    def call(self, at_stake, work):
        """Whatever was there before stays under torchrun too, unless this call is to replace it."""
        remember(kept=[it for path, it in self.written.items() if not path.startswith(at_stake)])
        work()
        self.written = hashes(self.top)
        remember(kept=list(self.written.values()))

    def rotate(self, stem):
        for old in sorted(glob.glob(f"{self.top}/*")):
            if not old.startswith(stem):
                self.call(
                    old, lambda it=old: (shutil.rmtree if os.path.isdir(it) else os.remove)(it)
                )

    def path(self, stem, part):
        return f"{stem}.{part}.pt" if self.writer == "pair" else f"{stem}/{part}.pt"

    def save_part(self, path, part):
        if self.writer == "safetensors" and part == "model":
            safetensors.torch.save_file(self.model.state_dict(), path)
        else:
            torch.save(self.state(part), path)

    def save_opened(self, path):
        with open(path, "wb") as file:
            torch.save(self.state(*self.parts), file)

    def save(self):
        stem = f"{self.top}/ckpt" + (f"-{int(self.model.step):03}" if self.is_numbered else "")
        if self.rotation == "before":
            self.rotate(stem)
        if self.writer == "file":
            self.call(stem, lambda: torch.save(self.state(*self.parts), stem))
        elif self.writer == "opened":
            self.call(stem, lambda: self.save_opened(stem))
        elif self.writer == "renamed":
            self.call("none", lambda: torch.save(self.state(*self.parts), f"{self.top}/next"))
            self.call(stem, lambda: os.replace(f"{self.top}/next", stem))
        elif self.writer == "dcp":
            state = self.tensors()
            writer = dcp.FileSystemWriter(stem, single_file_per_rank=False, sync_files=False)
            self.call(stem, lambda: dcp.save(state, storage_writer=writer, no_dist=True))
        elif self.writer == "accelerate":
            self.call(stem, lambda: self.accelerator.save_state(stem))
        else:
            for part in self.parts:
                path = self.path(stem, part)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self.call(path, lambda path=path, part=part: self.save_part(path, part))
        remember(whole=int(self.model.step))
        if self.rotation == "after":
            self.rotate(stem)

    def tensors(self):
        return {"first": self.model.step.clone(), "second": self.model.step.clone()}

    def resume(self):
        """As a script does that trusts the newest name. Gives the steps of what it has loaded."""
        found = sorted(glob.glob(f"{self.top}/ckpt*"))
        stem = found[-1].split(".")[0] if found else None
        if stem is None:
            return {0}
        if self.writer == "dcp":
            state = self.tensors()
            dcp.load(state, checkpoint_id=stem, no_dist=True)
            return {int(it) for it in state.values()}
        if self.writer == "accelerate":
            self.accelerator.load_state(stem)
        elif self.writer in ["file", "opened", "renamed"]:
            self.restore(torch.load(stem))
        for part in self.parts if self.writer in PAIRS else []:
            if self.writer == "safetensors" and part == "model":
                self.restore({part: safetensors.torch.load_file(self.path(stem, part))})
            else:
                self.restore(torch.load(self.path(stem, part)))
        return self.steps()

    def judge(self):
        there = hashes(self.top, ".paceline/set-aside", "out/.paceline/set-aside").values()
        if not set(known["kept"]) <= set(there):
            return "WRONG: a file is lost"
        if known["run"] != os.environ["PACELINE_RUN_ID"] or known["tries"] == 2:
            return "fails" if self.may_fail() else "WRONG: it fails, though it need not"
        remember(tries=known["tries"] + 1)
        steps = self.resume()
        self.step()
        if len(steps) > 1:
            return f"WRONG: it trains on from the steps {steps}"
        # A script that has removed its checkpoint has nothing, until it has named another.
        has_next = known["kept"] and not os.path.exists(f"{self.top}/next")
        if min(steps) < known["whole"] and (self.rotation != "before" or has_next):
            return f"WRONG: it resumes from {steps}, and not from {known['whole']}"
        return "resumes"

    def train(self):
        remember(kept=[], whole=0, tries=0, run=os.environ["PACELINE_RUN_ID"])
        self.written = {}
        os.makedirs(self.top)
        for left in reversed(range(self.saves)):
            self.step()
            self.step()
            countdown.value = 0 if left else known["at"]
            self.save()
        countdown.value = 0
        self.step()

    def clear(self):
        for folder in [self.top, ".paceline/set-aside", "out/.paceline/set-aside"]:
            shutil.rmtree(folder, ignore_errors=True)


if os.environ["PACELINE_ATTEMPT"] == "0":
    torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
    print("waiting for a parked interpreter")
    while not os.path.exists(f"{SCRATCH}/parked"):
        time.sleep(0.02)
    os.remove(f"{SCRATCH}/parked")
if known["at"]:
    case = Case()
    outcome = case.judge()
    with open(f"{SCRATCH}/outcomes", "a") as outcomes:
        traits = [case.writer, case.is_numbered, case.saves, case.rotation, case.parts[0]]
        print(f"seed {known['seed']} at {known['at']} {traits}: {outcome}", file=outcomes)
    case.clear()
    remember(done=known["done"] + 1)
while known["done"] < CASES:
    remember(at=known["at"] + 1)
    case = Case()
    case.train()
    case.clear()
    remember(seed=known["seed"] + 1, at=0)

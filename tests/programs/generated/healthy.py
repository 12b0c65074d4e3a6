"""Two ranks do what each seed says to a folder, and write down what they find after each act.

The notes must be the same with the hook and without it. Arguments: the first seed, and how many.
"""

import errno
import hashlib
import os
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.cloud_io import _atomic_save

NAMES = ["last.pt", "best.pt", "ckpt-7.pt", "ckpt-7.optim", "model", ".hidden", "a.b.c", "é.pt"]
# SeaweedFS reads a backslash as a slash, so there even plain PyTorch leaves a stray folder.
NAMES += [
    "a b.pt",
    "x" * 250,
    "back-slash.pt" if "ON_SEAWEEDFS" in os.environ else "back\\slash.pt",
]
FOLDERS = ["", "", "step-10/", "step-20/", "run_v2/feats/", "final/"]
# DCP's metadata has a random id, and its export a header in a random order.
RANDOM = (".metadata", "00001.safetensors")
warnings.simplefilter("ignore")


class Unsavable:
    def __reduce__(self):
        raise ValueError("cannot be saved")


def attributes(path):
    try:
        return sorted(os.listxattr(path))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return None


def describe(path):
    file = os.lstat(path)
    if os.path.islink(path):
        return os.readlink(path)
    facts = [oct(file.st_mode), file.st_uid, file.st_gid, attributes(path)]
    if os.path.isfile(path) and not path.endswith(RANDOM):
        facts += [file.st_nlink, hashlib.md5(pathlib.Path(path).read_bytes()).hexdigest()]
    return facts


def tree(top):
    paths = (f"{folder}/{it}" for folder, folders, files in os.walk(top) for it in folders + files)
    return sorted((it, describe(it)) for it in paths)


class Script:
    def __init__(self, seed):
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {rank}")
        self.top = f"out/{rank}"
        os.makedirs(self.top, exist_ok=True)

    def folder(self):
        folder = f"{self.top}/{self.own.choice(FOLDERS)}"
        if self.own.random() < 0.95:
            os.makedirs(folder, exist_ok=True)
        return folder

    def path(self):
        return self.folder() + self.own.choice(NAMES)

    def existing(self):
        found = sorted(str(it) for it in pathlib.Path(self.top).rglob("*") if it.is_file())
        return self.own.choice([it for it in found if not it.endswith(RANDOM)] or [self.path()])

    def target(self):
        return self.own.choice([self.path, self.existing])()

    def state(self, may_fail=True):
        state = {"w": torch.full((self.own.choice([1, 3000]),), self.own.random())}
        return {**state, "bad": Unsavable()} if may_fail and self.own.random() < 0.15 else state

    def act_save(self):
        kind = self.own.choice([str, pathlib.Path, os.path.abspath])
        torch.save(self.state(), kind(self.target()))

    act_save_more = act_save_again = act_save

    def act_save_by_keyword(self):
        torch.save(obj=self.state(), f=self.target(), pickle_protocol=4)

    def act_save_opened(self):
        with open(self.target(), "wb") as file:
            torch.save(self.state(), file)

    def act_save_and_rename(self):
        draft = self.path()
        torch.save(self.state(), draft)
        self.own.choice([os.replace, shutil.move])(draft, self.target())

    def act_save_while_open(self):
        with tempfile.NamedTemporaryFile(dir=self.folder()) as file:
            for number in range(3):
                torch.save(number, file.name)
                file.seek(0)
                assert torch.load(file) == number

    def act_save_while_reading(self):
        with open(self.existing(), "rb") as file:
            torch.save(self.state(), file.name)
            return hashlib.md5(file.read()).hexdigest()

    def act_save_in_threads(self):
        stem, states = self.folder() + "pair", [self.state() for _ in range(3)]
        with ThreadPoolExecutor(3) as pool:
            saves = [pool.submit(torch.save, it, f"{stem}.{n}") for n, it in enumerate(states)]
        return [type(it.exception()).__name__ for it in saves]

    def act_safetensors(self):
        safetensors.torch.save_file(self.state(), self.target())

    def act_lightning(self):
        _atomic_save(self.state(), self.target())

    def act_dcp(self):
        folder = self.folder()
        state = {f"w{n}": self.state(False)["w"] for n in range(3)}
        options = self.own.choice([{}, {"thread_count": 2}, {"overwrite": False}])
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)

    def act_export(self):
        writer = dcp.HuggingFaceStorageWriter(self.folder())
        dcp.save(self.state(False), storage_writer=writer, no_dist=True)

    def act_link(self):
        source = self.own.choice([self.existing, self.path])()
        self.own.choice([os.link, os.symlink])(os.path.abspath(source), self.path())

    def act_change_owner(self):
        owner = self.own.choice([(-1, 4242), (4242, 4242)]) if os.getuid() == 0 else (-1, -1)
        os.chown(self.existing(), *owner)

    def act_change_mode(self):
        os.chmod(self.existing(), self.own.choice([0o600, 0o664, 0o444]))

    def act_change_umask(self):
        os.umask(self.own.choice([0o022, 0o077, 0o002]))

    def act_set_attribute(self):
        os.setxattr(self.existing(), "user.origin", b"me")

    def act_remove(self):
        os.remove(self.existing())

    def act_remove_folder(self):
        self.own.choice([shutil.rmtree, os.rmdir])(self.folder().rstrip("/") + "/")
        os.makedirs(self.top, exist_ok=True)

    def act_rename_folder(self):
        os.rename(self.folder(), f"{self.top}/{self.own.choice(FOLDERS[2:])}")

    def act_tar(self):
        done = subprocess.run(f"tar c {self.top} | tar t", shell=True, capture_output=True)
        return done.returncode, done.stderr, sorted(done.stdout.split(b"\n"))

    def act_dawdle(self):
        time.sleep(self.own.random() / 200)

    def save_together(self, step):
        # Either rank may be the one to make the folder.
        os.umask(0o022)
        folder = f"out/both/{self.shared.choice(['last', f'step-{step}'])}"
        style, state = self.shared.randrange(4), {f"w{rank}": self.state(False)["w"]}
        if style == 0:
            os.makedirs(folder, exist_ok=True)
            torch.save(state, f"{folder}/rank{rank}.pt")
        elif style == 1:
            dcp.save(state, checkpoint_id=folder, use_collectives=False)
        else:
            save = dcp.save if style == 2 else lambda *a, **k: dcp.async_save(*a, **k).result()
            save(state, checkpoint_id=folder)
            # It has ended in a collective, so the folder is the script's at once.
            note(tree(folder))
        dist.barrier()
        note(tree("out/both"))
        dist.barrier()

    def run(self):
        acts = [it for it in dir(self) if it.startswith("act_")]
        for step in range(self.shared.randint(2, 5)):
            for act in self.own.choices(acts, k=self.own.randint(1, 5)):
                try:
                    outcome = getattr(self, act)()
                except (Exception, dcp.CheckpointException) as error:
                    outcome = type(error).__name__
                note(act, outcome, tree(self.top))
            if self.shared.random() < 0.2:
                self.save_together(step)
            optimizer.step()
            note("step", tree(self.top))


def note(*facts):
    print(seed, ascii(facts).replace(os.getcwd(), ""), file=notes)


dist.init_process_group("gloo")
rank, first, count = dist.get_rank(), *map(int, sys.argv[1:])
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
with open(f"{os.environ['SCRATCH']}/notes-{rank}", "w") as notes:
    for seed in range(first, first + count):
        os.umask(0o022)
        Script(seed).run()
        dist.barrier()
        if rank == 0:
            note(sorted(os.listdir("out")), os.path.exists(".paceline"))
            shutil.rmtree("out")
        dist.barrier()
dist.destroy_process_group()

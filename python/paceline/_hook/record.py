"""What one rank saves at one step, written down beside it. The agent's end is in records.rs.

.paceline/saves/ID/RANK.STATE   the paths, as JSON
.paceline/saves/ID/kept/        the files that this save replaces
.paceline/saves/ID/RANK/        a file that is being written
"""

import json
import os
import re
import shutil
from _thread import get_ident
from contextlib import suppress
from glob import escape, iglob
from itertools import islice

from .listings import HOME

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, List, Optional

VERSION = 1
_LEVELS = 3
# A record's states. PROVEN: all ranks have returned. PASSED: and the script has moved on.
SAVING, FAILED, RETURNED, PROVEN, PASSED = "saving", "failed", "returned", "proven", "passed"


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def series(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def is_a_checkpoint(path: str) -> bool:
    """Whether the job saves files of this name, or has been given a checkpoint in this folder."""
    _, step, _, given = os.environ["PACELINE_HOOK_SAVES"].split(" ", 3)
    if given and step != "0" and is_within(path, os.path.realpath(given)):
        return True
    root = path
    for _level in range(_LEVELS):
        root = os.path.dirname(root)
        for mark in islice(iglob(f"{escape(root)}/{HOME}/saves/*/0.*"), 16):
            with suppress(OSError, ValueError), open(mark) as file:
                saved = [f"{root}/{it['path']}" for it in json.load(file)["paths"]]
                if any(is_within(series(path), series(it)) for it in saved):
                    return True
    return False


class Record:
    def __init__(self, root: str, name: str, count: int, step: int, rank: int) -> None:
        self.root, self.count, self.step, self.rank = root, count, step, rank
        self.folder = os.path.join(root, HOME, "saves", name)
        # Each has `is_new`, and `is_stable` if nothing will write into it again.
        self.paths: Dict[str, Dict[str, bool]] = {}
        # Earlier checkpoints that the script will load again.
        self.best: List[str] = []
        # How many ranks must return, where the writer says.
        self.ranks = 0
        self.is_sharded = self.is_proven = self.has_failed = self.has_own_folder = False
        self.open_calls = self.calls = 0
        self.thread = get_ident()
        self.state: Optional[str] = None
        self._written = ""

    def covers(self, path: str) -> bool:
        return any(is_within(path, own) for own in self.paths)

    def add(self, path: str, is_new: bool, is_stable: bool) -> None:
        self.paths.setdefault(path, {"is_new": is_new, "is_stable": is_stable})

    def create(self) -> None:
        if not os.path.isdir(self.folder):
            self.state, self._written = None, ""
            os.makedirs(self.folder, exist_ok=True)

    def mark(self, state: str) -> None:
        """It makes no folder, as the script may have removed them on purpose."""
        paths = [{"path": os.path.relpath(it, self.root), **self.paths[it]} for it in self.paths]
        content = {"step": self.step, "ranks": self.ranks, "is_sharded": self.is_sharded}
        best = [os.path.relpath(it, self.root) for it in self.best if is_within(it, self.root)]
        text = json.dumps({"version": VERSION, **content, "paths": paths, "best": best})
        name = os.path.join(self.folder, f"{self.rank}.")
        if text != self._written:
            with open(name + "new", "w") as file:
                file.write(text)
            os.replace(name + "new", name + (self.state or state))
        if self.state not in (None, state):
            os.replace(f"{name}{self.state}", name + state)
        self.state, self._written = state, text

    def is_sealed(self) -> bool:
        sealed = os.path.join(self.folder, "sealed")
        return os.path.exists(sealed) or not os.path.exists(self.folder)

    def draft_for(self, path: str) -> str:
        """It has the same stem, since torch writes that into the file."""
        folder = os.path.join(self.folder, str(self.rank), str(get_ident()))
        os.makedirs(folder, exist_ok=True)
        name = os.path.basename(path)
        return os.path.join(folder, (name.rpartition(".")[0] or name) + ".partial")

    def _place_to_keep(self, path: str) -> "Optional[str]":
        kept = os.path.join(self.folder, "kept", os.path.relpath(path, self.root) + ".kept")
        if os.path.lexists(kept) or not os.path.isfile(path):
            return None
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        return kept

    def keep_by_link(self, path: str) -> None:
        """For a file that a rename is about to replace, so that its name is never missing."""
        kept = self._place_to_keep(path)
        if kept is not None:
            try:
                os.link(path, kept)
            except OSError:
                self.keep_by_rename(path)

    def keep_by_rename(self, path: str) -> None:
        kept = self._place_to_keep(path)
        # Another rank may have been quicker.
        with suppress(FileNotFoundError):
            if kept is not None:
                os.rename(path, kept)

    def keep_pointer(self, path: str) -> None:
        """For a file of a few bytes."""
        kept = self._place_to_keep(path)
        if kept is not None:
            shutil.copy2(path, f"{kept}.{self.rank}")
            os.rename(f"{kept}.{self.rank}", kept)

"""A Loop's checkpoints. Each is `loop-STEP.pt`, and any shards are in `loop-STEP` beside it."""

import os
import re
import shutil
import warnings
from contextlib import suppress

import torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Optional

VERSION, KEY = 1, "paceline"
_KEPT = 2


class Files:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        # What rotation needs to know of the checkpoints that it has looked at.
        self.marks: Dict[int, Dict[str, Any]] = {}

    def path(self, step: int) -> str:
        return os.path.join(self.folder, f"loop-{step}.pt")

    def shards(self, step: int) -> str:
        return os.path.join(self.folder, f"loop-{step}")

    def steps(self) -> "List[int]":
        """The newest first."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted((int(it[5:-3]) for it in names if re.fullmatch(r"loop-[1-9]\d*\.pt", it)))[
            ::-1
        ]

    def read(self, step: int, mmap: bool = False) -> "Dict[str, Any]":
        path = self.path(step)
        content = torch.load(path, map_location="cpu", weights_only=False, mmap=mmap)
        version = content.get(KEY, {}).get("version") if isinstance(content, dict) else None
        if version != VERSION:
            writer = "a later release of Paceline" if version else "another program"
            raise ValueError(f"{path} is from {writer}; give paceline.Loop another folder")
        self.note(step, content[KEY])
        return dict(content)

    def note(self, step: int, record: "Dict[str, Any]") -> None:
        self.marks[step] = {it: record[it] for it in ("is_asked", "is_finite", "is_sharded")}

    def _has_its_shards(self, step: int) -> bool:
        return not self.marks[step]["is_sharded"] or os.path.exists(
            f"{self.shards(step)}/.metadata"
        )

    def newest(self) -> "Optional[Dict[str, Any]]":
        steps = self.steps()
        for step in steps:
            try:
                content = self.read(step)
            except ValueError:
                raise
            except Exception as error:
                if step == steps[-1]:
                    raise RuntimeError(f"{self.path(step)} cannot be loaded: {error}") from error
                text = f"{self.path(step)} cannot be loaded, so an earlier one is used: {error}"
                warnings.warn(text, stacklevel=4)
                continue
            if self._has_its_shards(step):
                return content
        return None

    def write(self, step: int, content: "Dict[str, Any]", is_guarded: bool) -> None:
        """`is_guarded`: the agent's hook writes a draft and renames it, so we need not."""
        path = self.path(step)
        draft = path if is_guarded else os.path.join(self.folder, ".loop.tmp")
        os.makedirs(self.folder, exist_ok=True)
        torch.save(content, draft)
        if draft != path:
            os.replace(draft, path)

    def rotate(self, latest: int) -> None:
        """It keeps two, the last with finite weights, and those that somebody has asked for."""
        for step in set(self.steps()) - set(self.marks):
            with suppress(Exception):
                self.read(step, mmap=True)
        ours = [it for it in sorted(self.marks)[::-1] if it <= latest]
        ours = [it for it in ours if not self.marks[it]["is_asked"]]
        # With a disk for each machine, only rank 0's has the list of shards.
        whole = [it for it in ours if self._has_its_shards(it) or not os.path.exists(self.path(it))]
        finite = [it for it in whole if self.marks[it]["is_finite"]]
        for step in set(ours) - {latest, *whole[:_KEPT], *finite[:1]}:
            with suppress(OSError):
                os.remove(self.path(step))
            if self.marks.pop(step)["is_sharded"]:
                shutil.rmtree(self.shards(step), ignore_errors=True)

"""What a script loads before its first step, and which file it failed to load."""

import os
import re
import time
import weakref

from .agent import given_step
from .journal import Journal, encode
from .protocol import News, Slot
from .saves import real_path
from .steps import Steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Optional, Set, Tuple

# More than that is the data, and no checkpoint.
_PATHS_KEPT = 256
_DEPTH = 3
_PATIENCE_SECONDS = 5
# What scripts call the step in their checkpoints.
_STEP_KEYS = ("global_step", "step", "steps", "iter_num", "iteration", "iter", "it", "num_updates")
# The functions that read a checkpoint, each with its variable for the file or the folder.
_READERS = {
    ("torch/serialization.py", "load"): "f",
    ("safetensors/torch.py", "load_file"): "filename",
    ("safetensors/torch.py", "load_model"): "filename",
    ("json/__init__.py", "load"): "fp",
    ("transformers/trainer_callback.py", "load_from_json"): "json_path",
    ("checkpoint/state_dict_loader.py", "_load_state_dict"): "storage_reader",
}
# Running out of memory, a missing class or a changed model proves nothing.
_CORRUPT = re.compile(
    "PytorchStreamReader failed(?!.*alloc)|EOFError|JSONDecodeError|unexpected EOF"
    "|invalid load key|pickle data was truncated|Invalid magic number"
    "|SafetensorError.*deserializing header|Errno 22"
)
_MISSING = re.compile("FileNotFoundError|metadata is None")
_BEGINNINGS = (b"PK\x03\x04", b"\x80")


def _path(value: object) -> "Optional[str]":
    for it in (value, getattr(value, "path", None), getattr(value, "name", None)):
        if isinstance(it, (str, os.PathLike)):
            return real_path(it)
    return None


def _is_no_pickle(path: str) -> bool:
    with open(path, "rb") as file:
        return not file.read(4).startswith(_BEGINNINGS)


def unreadable(error: "Optional[BaseException]") -> "Optional[Tuple[str, bool]]":
    """The file that this error shows to be corrupt or missing, and whether it is missing."""
    path = None
    for _ in range(5):
        if error is None or isinstance(error, MemoryError):
            break
        words, trace = f"{type(error).__name__}: {error}", error.__traceback__
        while trace is not None:
            frame, trace = trace.tb_frame, trace.tb_next
            place = ("/".join(frame.f_code.co_filename.split("/")[-2:]), frame.f_code.co_name)
            path = _path(frame.f_locals.get(_READERS.get(place, ""))) or path
        if isinstance(error, FileNotFoundError) and error.filename:
            path = _path(error.filename)
        if path is not None and _MISSING.search(words):
            return path, True
        if path and (_CORRUPT.search(words) or ("Unpickling" in words and _is_no_pickle(path))):
            return path, False
        error = error.__cause__ or error.__context__
    return None


class Loads:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.is_over, self.has_read_buffer = steps, False, False
        # By path, what the script has restored from it: "weights", "state", both or neither.
        self.restored: Dict[str, Set[str]] = {}
        self.steps_named: List[int] = []
        # By id, a tensor or an optimizer's groups, and the path that it came from.
        self.sources: Dict[int, Tuple[Any, str]] = {}

    def loaded(self, file: object, content: object, is_state: bool = False) -> None:
        self.steps.has_loaded = True
        path = None if self.is_over or len(self.restored) >= _PATHS_KEPT else _path(file)
        if path is None:
            self.has_read_buffer |= not self.is_over
            return
        restored = self.restored.setdefault(path, set())
        if isinstance(content, dict):
            self.steps_named += [content[it] for it in _STEP_KEYS if type(content.get(it)) is int]
            self._note_sources(content, path, _DEPTH)
            # A scheduler's state.
            is_state = "last_epoch" in content and "_last_lr" in content
        if is_state:
            restored.add("state")

    def _note_sources(self, content: "Dict[object, Any]", path: str, depth: int) -> None:
        if "param_groups" in content:
            self.sources[id(content["param_groups"])] = content["param_groups"], path
            return
        for it in content.values():
            if isinstance(it, dict) and depth:
                self._note_sources(it, path, depth - 1)
            elif hasattr(type(it), "untyped_storage"):
                self.sources[id(it)] = weakref.ref(it), path

    def _restored_from(self, thing: object, what: str) -> None:
        self.steps.has_loaded = True
        known, path = self.sources.get(id(thing), (None, ""))
        if path and thing is (known() if isinstance(known, weakref.ref) else known):
            self.restored[path].add(what)

    def restored_weights(self, state: "Any") -> None:
        self._restored_from(next(iter(state.values()), None), "weights")

    def restored_optimizer(self, state: "Any") -> None:
        self._restored_from(state.get("param_groups"), "state")

    def forget(self) -> None:
        self.is_over, self.sources = True, {}

    def _write(self, journal: Journal, **more: object) -> None:
        names = {journal.name_of(path): sorted(what) for path, what in self.restored.items()}
        names.pop(None, None)
        journal.add(encode({"is": "loads", "files": names, **more}), is_urgent=True)

    def failed(self, journal: Journal, error: BaseException) -> None:
        path, is_missing = unreadable(error) or (None, False)
        name = path and journal.name_of(path)
        if name is not None:
            self._write(journal, unreadable=(name, is_missing))
            journal.agent.send(f"{News.UNREADABLE} {is_missing:d}", name)

    def await_review(
        self, journal: Journal, step: "Optional[int]", place: int, has_peers: bool
    ) -> None:
        """The agent ends an attempt that must not train on, and keeps what it would overwrite.

        With no `step`, the script is about to save, and has made none.
        """
        steps, page = self.steps, self.steps.page
        page[Slot.REVIEWED], deadline = 0, time.monotonic() + _PATIENCE_SECONDS
        self._write(journal)
        words = f"{os.getpid()} {journal.rank} {place} {has_peers:d} {bool(self.restored):d}"
        journal.agent.send(f"{News.REVIEW} {words}", str(step or 0))
        # The agent first writes -1, to show that it has heard. It may do so between two reads.
        answer = page[Slot.REVIEWED]
        while answer < 0 or (not answer and time.monotonic() < deadline):
            time.sleep(0.0002)
            answer = page[Slot.REVIEWED]
        if step is not None:
            journal.add('{"is":"trains"}')
        if not steps.is_start_certain:
            start = int(answer - 1) if answer else given_step()
            named = [it for it in self.steps_named if start and abs(it - start) <= 1]
            steps.start, steps.is_start_certain = max(named, default=start), bool(named)

"""Follows this process's saves, so that the agent can tell a complete one from a torn one.

All that is saved between two steps is one checkpoint. writers.py has what each framework writes.
"""

import atexit
import errno
import os
import re
import shutil
import threading
import time
import weakref
from contextlib import contextmanager, suppress

from .listings import HOME
from .record import FAILED, PASSED, PROVEN, RETURNED, SAVING, Record, is_within, series

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple

    from .process import Process

# Leaves room for several checkpoints of their own at one step.
_COUNTS_PER_STEP = 64
_COUNTS_PER_PYTHON = 1 << 44
_HOMES = 16
# A script that writes more files at one step is making data, not a checkpoint.
_PATHS = 256
# For the agent to make its hard links, before the next save may remove the files.
_SEAL_SECONDS = 0.5


def _is_beside(record: Record, path: str) -> bool:
    """As best.pt is beside ckpt-40.pt, which the script may have put to use by now."""
    if record.open_calls or record.covers(path) or not is_within(path, record.root):
        return False
    names = [it[len(record.root) :] for it in record.paths if record.paths[it]["is_new"]]
    return any(series(it) != it for it in names) and not re.search(r"\d", path[len(record.root) :])


class Saves:
    def __init__(self, process: "Process") -> None:
        self.process, self.pid = process, os.getpid()
        self.name, step, holds, given = os.environ["PACELINE_HOOK_SAVES"].split(" ", 3)
        self.given_step = int(step)
        self.holds, self.given = holds == "1", os.path.realpath(given) if given else None
        self.lock = threading.RLock()
        # Those that no step has followed yet.
        self.records: List[Record] = []
        self.futures: Dict[Any, Record] = {}
        self.unsealed: Optional[Record] = None
        self.roots: Set[str] = set()
        self.used_folders: Set[str] = set()
        self.saved_paths: Set[str] = set()
        # The fewest calls that have filled a folder such as ckpt-40. One with fewer is not over.
        self.usual_calls = 0
        self.last_count = 0
        # When the last one ended, and its paths.
        self.last: Optional[Tuple[float, List[str]]] = None
        self.judges: List[Tuple[weakref.ref[object], str]] = []
        self.first_count = process.place_in_line() * _COUNTS_PER_PYTHON
        atexit.register(self._exiting)

    def resolve(self, path: object) -> "Optional[str]":
        """The real path, if it is one to guard."""
        if not isinstance(path, (str, os.PathLike)) or os.getpid() != self.pid:
            return None
        text = os.fsdecode(path)
        real = os.path.realpath(text)
        if "://" in text or f"/{HOME}/" in real or not self.process.steps.is_expected():
            return None
        return real if self.given is None or is_within(real, self.given) else None

    def follow_best(self, judges: "Iterable[object]", attribute: str) -> None:
        """In that attribute, each of those has the path of its best checkpoint so far."""
        self.judges = [(weakref.ref(it), attribute) for it in judges]

    def _best(self) -> "List[str]":
        paths = (getattr(judge(), attribute, None) for judge, attribute in self.judges)
        return [os.path.realpath(it) for it in paths if it and isinstance(it, (str, os.PathLike))]

    def is_new(self, path: str) -> bool:
        """Not if the script has removed the last of this name, as then there is no way back."""
        may_have_resumed = self.process.steps.has_loaded and not re.search(
            r"\d", os.path.basename(path)
        )
        is_first = path not in self.saved_paths and not may_have_resumed
        self.saved_paths.add(path)
        return is_first and not os.path.lexists(path)

    def is_inside_a_writer(self, path: str) -> bool:
        return any(it.open_calls and it.covers(path) for it in self.records)

    def is_being_written_elsewhere(self, path: str) -> bool:
        """Whether this thread is doing the work of an asynchronous save."""
        with self.lock:
            others = [it for it in self.records if it.thread != threading.get_ident()]
            return any(it.open_calls and path in it.paths for it in others)

    def _own_folder(self, path: str, step: int) -> "Optional[str]":
        """A folder such as ckpt-40, which the script has made for this checkpoint alone."""
        folder = os.path.dirname(path)
        parent, name = os.path.split(folder)
        numbers = [int(number) for number in re.findall(r"\d+", name)]
        is_special = (
            is_within(os.getcwd(), folder) or folder == self.given or os.path.ismount(folder)
        )
        if not numbers or is_special or folder in self.used_folders:
            return None
        with suppress(FileNotFoundError):
            changes = (os.lstat(f"{folder}/{it}").st_mtime for it in os.listdir(folder))
            if any(at < self.process.steps.began_at for at in changes):
                return None
        if step > 2 and any(abs(number - step) <= 1 for number in numbers):
            return folder
        siblings = os.listdir(parent) if os.path.isdir(parent) else []
        return folder if any(it != name and series(it) == series(name) for it in siblings) else None

    def _count(self) -> int:
        return self.first_count + self.process.steps.made_in_all() * _COUNTS_PER_STEP

    def _record_for(self, path: str, is_alone: bool, step: "Optional[int]") -> "Optional[Record]":
        steps = self.process.steps
        count = self._count()
        self._close_done_futures()
        self._pass_before(count)
        if is_alone or any(it.count == count and _is_beside(it, path) for it in self.records):
            count = max(count, self.last_count) + 1
        current = [it for it in self.records if it.count == count]
        for record in current:
            if record.covers(path):
                return record
        step = steps.step_to_save(self.given_step) if step is None else step
        folder = self._own_folder(path, step)
        root = self.given or os.path.dirname(folder or path)
        self.roots = {it for it in self.roots if os.path.isdir(it)}
        if len(self.roots | {root}) > _HOMES or sum(len(it.paths) for it in current) >= _PATHS:
            return None
        found = next((it for it in current if it.root == root), None)
        if found is None:
            self._await_seal()
            found = Record(root, self.name.replace("#", str(count)), count, step, self.process.rank)
            self.records.append(found)
            self.roots.add(root)
        if folder is not None:
            found.add(folder, is_new=True, is_stable=False)
            found.has_own_folder = True
        self.last_count, steps.after_step = max(count, self.last_count), self._stepped
        return found

    def begin(
        self,
        path: str,
        prepare: "Callable[[Record], None]",
        is_alone: bool = False,
        step: "Optional[int]" = None,
    ) -> "Optional[Record]":
        """`prepare` adds the paths. Without a record, the save goes on unguarded."""
        with self.lock:
            try:
                record = self._record_for(path, is_alone, step)
                if record is not None:
                    record.create()
                    prepare(record)
                    record.mark(SAVING)
                    record.open_calls += 1
                    self._tell(record)
                return record
            except Exception as error:
                # To write in place on a full disk would lose the last good file.
                if self.given and getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self.process.agent.give_up("guard a save", error)
                return None

    def end(self, record: "Optional[Record]", has_failed: bool, proves: bool) -> None:
        """`proves`: the writer ends in a collective, so every rank has written its part."""
        if record is None:
            return
        with self.lock:
            record.open_calls -= 1
            record.has_failed |= has_failed
            if record.open_calls == 0:
                record.calls += 1
                self.last = (time.monotonic(), list(record.paths))
                record.is_proven = proves
                is_short = record.has_own_folder and record.calls < self.usual_calls
                if record.has_failed or not is_short:
                    self._close(record)

    @contextmanager
    def calling(self, record: "Optional[Record]", proves: bool) -> "Iterator[None]":
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self.end(record, has_failed, proves)

    def end_with(self, record: Record, future: "Any") -> None:
        self.futures[future] = record
        future.add_done_callback(lambda _: self._close_done_futures())

    def _close_done_futures(self) -> None:
        """The script may hear of a future's end before its callbacks run."""
        with self.lock:
            for future in [it for it in self.futures if it.done()]:
                has_failed = future.cancelled() or future.exception() is not None
                self.end(self.futures.pop(future), has_failed, proves=True)

    def _close(self, record: Record, state: "Optional[str]" = None) -> None:
        state = state or (PROVEN if record.is_proven else RETURNED)
        with suppress(OSError):
            record.best = self._best()
            record.mark(FAILED if record.has_failed else state)
        self._tell(record)

    def _tell(self, record: Record) -> None:
        under_way = [it.count for it in self.records if it.state == SAVING]
        self.process.agent.send(f"saves {self.pid} {min(under_way, default='')}", record.root)

    def _stepped(self) -> None:
        with self.lock, suppress(Exception):
            self._pass_before(self._count())
            if not self.records:
                self.process.steps.after_step = None

    def _pass_before(self, count: int) -> None:
        """Ranks make their steps together, so all have returned from the saves before a step."""
        step_began = count - count % _COUNTS_PER_STEP
        for record in [it for it in self.records if it.count < step_began and not it.open_calls]:
            self.records.remove(record)
            self._close(record, PASSED)
            if record.has_own_folder:
                self.usual_calls = min(self.usual_calls or record.calls, record.calls)
            self.used_folders.update(map(os.path.dirname, record.paths))
            self.unsealed = record if self.holds and not record.has_failed else None

    def _await_seal(self) -> None:
        record, self.unsealed = self.unsealed, None
        deadline = time.monotonic() + _SEAL_SECONDS
        while (
            record and not self.records and not record.is_sealed() and time.monotonic() < deadline
        ):
            time.sleep(0.001)

    def _exiting(self) -> None:
        """A last save may have fewer files than the others."""
        if os.getpid() == self.pid and not self.process.ending.has_raised:
            self._close_done_futures()
            for record in self.records:
                if not record.open_calls:
                    self._close(record)

    def rename(self, call: "Callable[[], object]", source: object, target: object) -> object:
        """A careful script saves under one name, and then gives it another."""
        old, new = self.resolve(source), self.resolve(target)
        if old is None or new is None or old == new:
            return call()
        with self.lock:
            for record in [it for it in self.records if is_within(it.root, old)]:
                # It would go along, where nobody would find it again.
                shutil.rmtree(record.folder, ignore_errors=True)
                with suppress(OSError):
                    os.removedirs(os.path.dirname(record.folder))
            moved = [it for it in self.records if any(is_within(own, old) for own in it.paths)]
            if not moved or not is_within(new, moved[-1].root) or os.path.islink(str(target)):
                return call()
            record, is_new = moved[-1], self.is_new(new)
            with suppress(OSError):
                record.keep_by_link(new)
            result = call()
            for own in [it for it in record.paths if is_within(it, old)]:
                record.paths[new + own[len(old) :]] = {**record.paths.pop(own), "is_new": is_new}
            record.add(new, is_new, is_stable=False)
            self.last = (time.monotonic(), list(record.paths))
            with suppress(OSError):
                record.mark(record.state or SAVING)
            return result

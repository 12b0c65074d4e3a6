"""Follows this process's saves for the journal. All that is saved between two steps is one save.

Outside a save call, the script's folders have nothing of ours. What the facts mean for a restart is
the agent's to decide, in core/src/checkpoint.
"""

import atexit
import itertools
import os
import re
import threading
import time
import weakref
import zlib
from contextlib import contextmanager, suppress

from . import drafts
from .fence import Fence
from .journal import Journal, encode, quote
from .listings import OURS, hide
from .protocol import Slot
from .steps import Steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple

_COUNTS_PER_STEP = 64
_COUNTS_PER_PYTHON = 1 << 44
# For the agent to take its snapshot, before the next save may remove the files.
_SNAPSHOT_SECONDS = 0.5
# A stop waits so long for the next file of a save that lacks a usual one.
_PAUSE_SECONDS = 1
_PATHS_KEPT = 256
_BETWEEN_DATA_SECONDS = 0.1
_DIGITS = re.compile(r"\d+")


def real_path(path: object) -> "Optional[str]":
    text = os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else "://"
    return None if "://" in text else os.path.realpath(text)


def size_of(paths: "Iterable[str]") -> int:
    size = 0
    for path in paths:
        below = (f"{folder}/{it}" for folder, _, names in os.walk(path) for it in names)
        for file in below if os.path.isdir(path) else [path]:
            with suppress(OSError):
                size += os.path.getsize(file)
    return size


def date_of(path: str) -> "Optional[int]":
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


class Call:
    """One call that writes a file, or a framework's call that writes a folder."""

    def __init__(self, number: int, count: int, path: str, step: int = 0) -> None:
        self.number, self.count, self.path, self.step = number, count, path, step
        self.is_collective = self.has_room = self.has_replaced = False
        # For a folder: its lines of the journal, until they are in it too, and our files in it.
        self.lines = ""
        self.traces: List[str] = []
        # And the files that the framework writes in place.
        self.opened: List[str] = []


class Saves:
    def __init__(
        self, journal: Journal, steps: Steps, place: int, restored: "Dict[str, Set[str]]"
    ) -> None:
        self.journal, self.steps, self.pid = journal, steps, os.getpid()
        self.fence = Fence(journal.agent, steps.page, journal.id_of(0))
        self.first_count, self.numbers = place * _COUNTS_PER_PYTHON, itertools.count()
        self.lock = threading.RLock()
        self.calls: List[Call] = []
        self.folders: List[Call] = []
        # The counts of the saves that no step has followed, and of the last that one has.
        self.unpassed: Set[int] = set()
        self.passed: Optional[int] = None
        # Of the present save: its count, the date of its first file, and its paths.
        self.count, self.since = -1, 0
        self.paths: List[str] = []
        self.ended_at, self.hides_drafts, self.is_alone = 0.0, False, False
        # Its paths without their numbers. For each of those, what every earlier save had with it.
        self.series = {_DIGITS.sub("", path) for path, what in restored.items() if what}
        self.usual: Dict[str, Set[str]] = {}
        # Those that have an optimizer's state, each with whether it has nothing else.
        self.states = {_DIGITS.sub("", it): False for it in restored if "state" in restored[it]}
        # The files that are signed as half of a pair.
        self.halves: List[str] = []
        # The folders that the script has made, each with the steps made by then.
        self.made: Dict[str, int] = {}
        # Until the next step: opened files that are to be copied, and what failed calls replaced.
        self.opened: Set[str] = set()
        self.destroyed: Dict[str, Tuple[int, int]] = {}
        self.traces: List[str] = []
        # The devices on which no file can be renamed.
        self.unrenamable: Set[int] = set()
        self.judges: List[Tuple[weakref.ref[object], str]] = []
        steps.after_step = self._stepped
        atexit.register(self._exiting)

    def follow_best(self, judges: "Iterable[object]", attribute: str) -> None:
        """In that attribute, each of those has the path of its best checkpoint so far."""
        self.judges = [(weakref.ref(it), attribute) for it in judges]

    def makes_folder(self, path: str) -> None:
        # The journal makes its own folder too.
        if f"{path}/".startswith(f"{self.journal.folder}/"):
            return
        if len(self.made) >= _PATHS_KEPT:
            self.made.clear()
        self.made[path] = self.steps.made_in_all()
        name = self.journal.name_of(path)
        if name:
            self.journal.add(encode({"is": "makes", "count": self._count(), "path": name}))
            self.unpassed.add(self._count())

    def levels_made(self, path: str) -> int:
        """How many of the folders above it were made for this save. A thread may save late."""
        if path.rpartition("/")[0] not in self.made:
            return 0
        is_late = threading.get_ident() != self.steps.thread
        least, levels = 1 if is_late else max(1, self.steps.made_in_all()), 0
        path = path.rpartition("/")[0]
        while self.made.get(path, 0) >= least:
            path, levels = path.rpartition("/")[0], levels + 1
        return levels

    def _count(self) -> int:
        return self.first_count + self.steps.made_in_all() * _COUNTS_PER_STEP + self.is_alone

    @contextmanager
    def alone(self) -> "Iterator[None]":
        """For a survivor's save, which is no part of any that the fault has cut off."""
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = False

    def is_making_data(self) -> bool:
        """Whether it writes file after file, and makes no step, as for a cache of features."""
        is_at_it = time.monotonic() < self.ended_at + _BETWEEN_DATA_SECONDS
        return len(self.paths) >= _PATHS_KEPT and is_at_it and self.count == self._count()

    def missing(self) -> "Set[str]":
        """The series that have always come with one of the present save's, and have not yet."""
        return {it for own in self.series for it in self.usual.get(own, ())} - self.series

    def has_state(self, target: object, is_bare: bool) -> None:
        """That file is about to get an optimizer's state."""
        with self.lock:
            self.states[_DIGITS.sub("", real_path(target) or "")] = is_bare

    def sign(self, path: str) -> "Optional[int]":
        """The dates show half of a pair, in case the journal is lost with its machine."""
        with self.lock:
            missing = () if self.journal.root or self.folders else self.missing()
            if missing and self.states.keys() & self.series:
                is_half = all(self.states.get(it) for it in self.series)
            else:
                is_half = any(it in self.states for it in missing)
            date = self.fence.sign(path, is_half)
            if is_half:
                self.halves.append(path)
            else:
                self._sign_halves_as_whole()
            return date

    def _sign_halves_as_whole(self) -> None:
        while self.halves:
            path = self.halves.pop()
            if date_of(path) == self.fence.dates.get(path):
                self.fence.sign(path)

    def open(self, path: str, folder: "Optional[Call]" = None) -> Call:
        with self.lock:
            call = Call(
                next(self.numbers),
                folder.count if folder else self._count(),
                path,
                # An asynchronous save writes its files some steps later.
                folder.step if folder else self.steps.step_to_save(),
            )
            if call.count > self.count:
                self._await_snapshot()
                self.count, self.since, self.paths = call.count, 0, []
                series, self.series = self.series, set()
                if len(self.usual) >= _PATHS_KEPT:
                    self.usual, self.states = {}, {}
                for it in series:
                    self.usual[it] = self.usual.get(it, series) & series
            if len(self.paths) < _PATHS_KEPT and folder is None:
                self.paths.append(path)
                self.series.add(_DIGITS.sub("", path))
            if threading.get_ident() != self.steps.thread and not self.hides_drafts:
                # The script goes on meanwhile, and may list the folder.
                self.hides_drafts = True
                hide(everywhere=True)
            self.calls.append(call)
            page = self.steps.page
            page[Slot.SAVE], page[Slot.SAVING_UNTIL] = self.calls[0].count, float("inf")
            return call

    def begin(self, call: Call, was: "Optional[int]", more: str = "") -> str:
        """`more` is further fields. They are spelled out, which is quicker than `encode`."""
        name = quote(str(self.journal.name_of(call.path)))
        more += ',"is_alone":true' * self.is_alone
        line = (
            f'{{"is":"begins","call":{call.number},"count":{call.count},"step":{call.step},'
            f'"at":{time.time() * 1e3:.0f},"path":{name},"was":{"null" if was is None else was}'
            f"{more}}}"
        )
        self.journal.add(line, self.journal.has_snapshots)
        return line

    def end(self, call: Call, has_raised: bool, date: "Optional[int]" = None) -> None:
        with self.lock:
            self.calls.remove(call)
            self.unpassed.add(call.count)
            self.journal.add(
                f'{{"is":"ends","call":{call.number},"count":{call.count},'
                f'"has_raised":{"true" if has_raised else "false"},"date":{date or "null"}}}'
            )
            self._note_best(call.count)
            self.ended_at = time.monotonic()
            if not self.calls:
                is_short = bool(self.missing()) and call.count == self._count()
                self.steps.page[Slot.SAVING_UNTIL] = is_short and self.ended_at + _PAUSE_SECONDS

    def folder_around(self, path: str) -> "Optional[Call]":
        """The framework's call that a write to this path is part of."""
        for folder in self.folders:
            if f"{path}/".startswith(f"{folder.path}/"):
                self.mark(folder)
                return folder
        return None

    def mark(self, call: Call) -> None:
        """Notes in the folder that the call is under way, in case the journal is lost."""
        name = f"{OURS}-{self.journal.id_of(call.count)}_begun_{self.journal.token}{call.number}"
        if call.lines:
            with suppress(OSError), open(f"{call.path}/{name}", "w") as file:
                call.traces.append(file.name)
                lines, call.lines = call.lines, ""
                file.write(lines)

    def _held_as(self, path: str, call: Call) -> str:
        save_id, (parent, name) = self.journal.id_of(call.count), os.path.split(path)
        if self.journal.root:
            return self.kept(path, save_id)
        return f"{parent}/{OURS}-{save_id}_held_{name}"

    def hold(
        self, path: str, call: Call, keep: "Callable[[str, str], object]", **facts: object
    ) -> None:
        """Keeps a file that is being replaced: until the framework's call returns, or longer."""
        journal, held = self.journal, self._held_as(path, call)
        if not os.path.isfile(path) or held in call.traces:
            return
        with suppress(OSError):
            facts.update(path=journal.name_of(path), held=journal.name_of(held))
            journal.add(encode({"is": "holds", "count": call.count, **facts}))
            drafts.discard(held)
            keep(path, held)
            call.traces.append(held)

    def replace(
        self, path: str, call: Call, rename: "Callable[[], object]", **facts: object
    ) -> object:
        """Holds the file that `rename` replaces. If that fails, the file has its name again."""
        if not os.path.isfile(path):
            return rename()
        try:
            self.hold(path, call, drafts.link_or_move, **facts)
            return rename()
        except BaseException:
            with suppress(OSError, ValueError):
                if not os.path.lexists(path):
                    drafts.rename(self._held_as(path, call), path)
                    call.traces.remove(self._held_as(path, call))
            raise

    def kept(self, path: str, label: str) -> str:
        with suppress(OSError):
            os.makedirs(f"{self.journal.folder}/kept", exist_ok=True)
        return f"{self.journal.folder}/kept/{label}.{zlib.crc32(os.fsencode(path)):x}"

    def rename(self, rename: "Callable[[], object]", old: str, new: str) -> object:
        """A careful script saves under one name, and then gives it another."""
        names = self.journal.name_of(old), self.journal.name_of(new)
        moved = [it for it in self.paths if f"{it}/".startswith(f"{old}/")]
        if not moved or None in names or old == new:
            return rename()
        self.fence.check(new)
        was = date_of(new)
        is_file = was is not None and os.path.isfile(old)
        if is_file:
            drafts.date_apart(old, was)
        if is_file and self.journal.root:
            result = self.replace(new, Call(0, self.count, new), rename, for_a_rename=True)
        else:
            result = rename()
        if _DIGITS.sub("", old) in self.states:
            self.states[_DIGITS.sub("", new)] = self.states[_DIGITS.sub("", old)]
        self.paths = [new + it[len(old) :] if it in moved else it for it in self.paths]
        self.series = {_DIGITS.sub("", it) for it in self.paths}
        self.opened = {new if it == old else it for it in self.opened}
        for it in moved:
            self.fence.dates.pop(it, None)
            self.sign(new + it[len(old) :])
        if not self.calls and not self.missing():
            self.steps.page[Slot.SAVING_UNTIL] = 0
        facts = {"count": self.count, "from": names[0], "to": names[1], "was": was}
        self.journal.add(encode({"is": "renames", **facts}))
        return result

    def _stepped(self) -> None:
        if self.unpassed:
            with self.lock, suppress(Exception):
                self._pass()
        else:
            self.fence.check_own()

    def _pass(self) -> None:
        self._let_go()
        self._sign_halves_as_whole()
        while self.opened:
            path = self.opened.pop()
            copy = self.kept(path, "copy")
            drafts.discard(copy)
            with suppress(OSError):
                drafts.copy(path, copy)
            names = {"path": self.journal.name_of(path), "held": self.journal.name_of(copy)}
            self.journal.add(encode({"is": "copies", "count": self.count, **names}))
        self.fence.check_own()
        self._tell_passes(self.unpassed)
        if not self.calls:
            self.steps.page[Slot.SAVING_UNTIL] = 0

    def pass_if_overtaken(self, call: Call) -> None:
        """An asynchronous save has had its steps, and the next may begin before another."""
        if call.count < self._count():
            with self.lock:
                self._tell_passes(self.unpassed & {call.count})

    def _tell_passes(self, counts: "Set[int]") -> None:
        for count in sorted(counts.difference(it.count for it in self.calls)):
            self.unpassed.remove(count)
            self.passed = count if count == self.count else self.passed
            self._note_best(count)
            self.journal.add(f'{{"is":"passes","count":{count}}}', bool(self.journal.root))

    def _note_best(self, count: int) -> None:
        if self.judges:
            paths = (real_path(getattr(judge(), it, None) or None) for judge, it in self.judges)
            best = [*filter(None, (self.journal.name_of(it) for it in paths if it))]
            self.journal.add(encode({"is": "prefers", "count": count, "best": best}))

    def _await_snapshot(self) -> None:
        passed, self.passed, deadline = self.passed, None, time.monotonic() + _SNAPSHOT_SECONDS
        if passed is not None and self.journal.has_snapshots and not self.calls:
            sign = f"{self.journal.folder}/kept/{self.journal.id_of(passed)}.seen"
            while not os.path.exists(sign) and time.monotonic() < deadline:
                time.sleep(0.001)

    def _let_go(self) -> None:
        """The script has got over its failed saves."""
        while self.destroyed:
            os.close(self.destroyed.popitem()[1][0])
        while self.traces:
            drafts.discard(self.traces.pop())

    def rescue(self) -> None:
        """The script is dying, so the agent will want the files that its failed saves replaced."""
        self.traces, self.halves = [], []
        if self.count in self.unpassed:
            self.journal.add(f'{{"is":"raises","count":{self.count}}}')
        while self.destroyed:
            path, (file, count) = self.destroyed.popitem()

            def copy(_: str, held: str, source: str = f"/proc/self/fd/{file}") -> None:
                drafts.copy(source, held)

            self.hold(path, Call(0, count, path), copy)

    def _exiting(self) -> None:
        if os.getpid() == self.pid:
            self._let_go()
            # The script has ended by itself, so its last save has all that it was to have.
            self._sign_halves_as_whole()

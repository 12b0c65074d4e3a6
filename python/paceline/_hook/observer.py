"""A thread that keeps the page's counters fresh, and tells the agent where this rank is.

Its answers are read in monitor/stacks/answers.rs.
"""

import _thread
import atexit
import json
import os
import signal
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from . import stacks
from .agent import Agent, write_whole
from .collectives import Collectives
from .protocol import Feature, Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional

_PAUSE_SECONDS = 0.25

# The models under DDP, each with what must live as long as it does.
models: "WeakKeyDictionary[Any, object]" = WeakKeyDictionary()


class Observer:
    def __init__(
        self, agent: Agent, page: "memoryview[float]", look_back: "Callable[[bool], None]"
    ) -> None:
        self.agent, self.page, self.pid, self.look_back = agent, page, os.getpid(), look_back
        self.torchs = Collectives()
        self.collectives: Any = self.torchs
        self.has_groups = False
        # For a framework whose device may be at work while nothing here shows it.
        self.awaits_device: Optional[Callable[[], bool]] = None
        self.trainer, self.answered = _thread.get_ident(), 0.0
        self.written: Dict[str, bytes] = {}
        # Python ends a thread that wakes during its shutdown, and in torch's code that aborts.
        self.turn, self.is_closed = _thread.allocate_lock(), False
        atexit.register(self.leave_groups, True)
        # Not through `threading`, as some scripts join every thread that it lists.
        _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGRTMIN - 2))
        while not self.is_closed:
            time.sleep(_PAUSE_SECONDS)
            answered = self.answered
            with self.turn, suppress(Exception):
                if not self.is_closed:
                    self._count()
                    if self.page[Slot.REQUEST] != self.answered:
                        self.answered = self.page[Slot.REQUEST]
                        self._answer(has_failed=False)
            # A script that failed may be held up before its exit handlers can say so.
            # Not under `turn`, which the report of a failure takes.
            with suppress(Exception):
                if self.answered != answered and stacks.is_joining(stacks.of_thread(self.trainer)):
                    self.look_back(True)

    def _count(self) -> None:
        if not self.has_groups:
            return
        page, groups = self.page, self.collectives.count()[: (len(self.page) - Slot.GROUPS) // 3]
        for place, group in zip(range(Slot.GROUPS, len(page), 3), groups):
            if page[place + 2] != group.entered:
                page[Slot.ACTIVE_AT] = time.monotonic()
            identity = next(iter(group.ids.values()))
            page[place], page[place + 1], page[place + 2] = identity, group.size, group.entered
            page[Slot.IS_ON_GPU] = page[Slot.IS_ON_GPU] or "nccl" in group.ids
        page[Slot.GROUP_COUNT] = len(groups)

    def join_groups(self, rank: int, collectives: object = None) -> None:
        with self.turn:
            self.collectives = collectives or self.torchs
            self.collectives.form_anew()
            self.has_groups, self.page[Slot.RANK], self.page[Slot.IS_FINAL] = True, rank, 0
            self.page[Slot.ACTIVE_AT] = time.monotonic()

    def leave_groups(self, is_exit: bool = False) -> None:
        """The counters stay, to show what a rank that has gone had entered."""
        if os.getpid() == self.pid:
            with self.turn, suppress(Exception):
                self.is_closed = is_exit
                self._count()
                self.has_groups, self.page[Slot.IS_FINAL] = False, 1

    def tell_of_failure(self) -> None:
        """Gloo aborts on a collective of the wrong size, so only survivors can say whose it was."""
        with self.turn, suppress(Exception):
            if self.has_groups:
                self._answer(has_failed=True)

    def _answer(self, has_failed: bool) -> None:
        answer = {
            "request": int(self.answered),
            "has_failed": has_failed,
            "frames": stacks.of_training(self.trainer),
            "is_evaluating": any(not model.module.training for model in list(models)),
            "awaits_device": bool(self.awaits_device and self.awaits_device()),
            "groups": self._groups(has_failed),
        }
        for backend, records in self.collectives.raw().items():
            if self.written.get(backend) != records:
                self.written[backend] = records
                with suppress(OSError):
                    self._write(f"{backend}-{self.pid}", records)
        self._write(f"answer-{self.pid}", json.dumps(answer).encode())

    def _groups(self, has_failed: bool) -> "List[Dict[str, object]]":
        try:
            return list(self.collectives.describe(has_failed)) if self.has_groups else []
        except Exception as error:
            self.agent.give_up(Feature.NAME_COLLECTIVES, error)
            return []

    def _write(self, name: str, content: bytes) -> None:
        write_whole(os.path.join(self.agent.folder, "attempt", name), content)

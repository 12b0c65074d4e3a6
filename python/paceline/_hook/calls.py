"""Has this rank save at the boundary between steps that the agents choose for all.

Their end is in training/calls.rs. An ordinary step costs one write and one read of the page.
"""

import atexit
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

from . import page as at
from . import peers
from .shield import Shield

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, List, NoReturn, Optional

    from .process import Process

ROUTINE, ASKED, STOP = 1, 2, 3
_PATIENCE_SECONDS = 5
_SECONDS_BETWEEN_LOOKS_AT_ROOM = 2
# For this save and the script's next, which may be a little larger.
_SAVES_TO_FIT = 2.2
# Until a save has been timed.
_BYTES_A_SECOND, _LEAST_SECONDS = 500e6, 0.1


def size_of(paths: "Iterable[str]") -> int:
    size = 0
    for path in paths:
        below = (f"{folder}/{it}" for folder, _, names in os.walk(path) for it in names)
        for file in below if os.path.isdir(path) else [path]:
            with suppress(OSError):
                size += os.path.getsize(file)
    return size


class Calls:
    def __init__(self, process: "Process") -> None:
        process.steps.open()
        self.process, self.page = process, process.steps.page
        self.boundary, self.heard = 0, 0.0
        # The boundary to save at, and since when this rank has been held up for that.
        self.target: Optional[int] = None
        self.began_at = 0.0
        self.folder, self.size = ".", 0
        is_routine = os.environ.get("PACELINE_HOOK_RESUME") == "routinely"
        self.next_look_at = 0.0 if is_routine else float("inf")
        # For a plain loop, which is saving until it asks again.
        self.step_in_hand: Optional[int] = None
        self.shield: Optional[Shield] = None

    def listen(self, folder: str, size: int) -> None:
        self.folder, self.size = folder, size
        page = self.page
        page[at.SAVE_SECONDS] = max(_LEAST_SECONDS, size / _BYTES_A_SECOND)
        page[at.IS_SAVE_MEASURED], page[at.SAVED_AT] = 0, time.monotonic()
        page[at.LISTENS_AMONG] = peers.world()
        if "PACELINE_HOOK_SLURM" in os.environ and self.shield is None:
            with suppress(ValueError):
                self.shield = Shield()
        self.process.agent.send("listens")

    def is_listening(self) -> bool:
        return self.page[at.LISTENS_AMONG] != 0

    def stop_listening(self) -> None:
        if self.is_listening() and self.step_in_hand is None:
            self.page[at.LISTENS_AMONG] = 0
            self._lift_shield()
            self.heard = self.page[at.CALL]
            self.settle(None)

    def _lift_shield(self) -> None:
        shield, self.shield = self.shield, None
        if shield is not None:
            with suppress(ValueError):
                shield.lift()

    def has_room(self) -> bool:
        folder = os.path.abspath(self.folder)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        try:
            return shutil.disk_usage(folder).free >= _SAVES_TO_FIT * self.size
        except OSError:
            return True

    def purpose_here(self) -> int:
        """Call it at each boundary. Unless it gives 0, save and then `settle`."""
        page = self.page
        self.boundary = page[at.BOUNDARY] = self.boundary + 1
        if self.process.steps.ended_at >= self.next_look_at:
            self.next_look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_ROOM
            page[at.LACKS_ROOM] = not self.has_room()
        if page[at.CALL] != self.heard:
            self._await_decision()
        if self.target != self.boundary:
            return 0
        self.began_at = time.monotonic()
        return int(page[at.PURPOSE])

    def _await_decision(self) -> None:
        page, deadline = self.page, time.monotonic() + _PATIENCE_SECONDS
        while True:
            call, decision = page[at.CALL], page[at.DECISION]
            is_late = page[at.IS_RELEASED] or time.monotonic() > deadline
            if page[at.CALL] == call and (decision or is_late):
                break
            time.sleep(0.0002)
        self.heard = call
        # A coordinator that is lost may have told only some ranks, and a save is a collective.
        try:
            self.target = int(peers.first(f"call/{call:.0f}", str(int(decision))))
        except RuntimeError:
            self.target = 0
        if self.target < self.boundary:
            self.settle(None)

    def note_save(self, seconds: float, size: int) -> None:
        """For the script's own saves too."""
        page, self.size = self.page, size or self.size
        page[at.SAVE_SECONDS], page[at.IS_SAVE_MEASURED] = seconds, 1
        page[at.SAVED_AT] = time.monotonic()
        if self.next_look_at < float("inf"):
            page[at.LACKS_ROOM] = not self.has_room()

    def settle(self, step: "Optional[int]") -> None:
        """With the step that is saved, if any is."""
        self.target = None
        self.page[at.SETTLED_STEP] = -1 if step is None else step
        self.page[at.SETTLED] = self.heard
        self.process.agent.send("listens")

    def finish(self, step: int) -> None:
        """Settles after a save, and returns unless that was for a stop."""
        stops = self.page[at.PURPOSE] == STOP
        if stops:
            self._lift_shield()
            _outlast_the_signal()
        self.settle(step)
        if stops:
            self._exit()

    def _exit(self) -> "NoReturn":
        # Until all have saved, since a launcher above us would answer an exit by ending the others.
        while not self.page[at.IS_RELEASED]:
            time.sleep(0.001)
        self.process.ending.is_hurried = True
        sys.exit(128 + signal.SIGTERM)

    def ask(self) -> str:
        """This is `sys.paceline_should_save`."""
        if self.step_in_hand is not None:
            self.finish(self._take_step_in_hand())
        if not self.is_listening():
            saves = self.process.saves()
            self.listen(saves and saves.given or ".", 0)
            atexit.register(self._exiting)
        purpose = self.purpose_here()
        if not purpose:
            return ""
        saves = self.process.saves()
        self.step_in_hand = self.process.steps.step_to_save(saves.given_step if saves else 0)
        return "stop" if purpose == STOP else "save"

    def _take_step_in_hand(self) -> int:
        step, self.step_in_hand = self.step_in_hand, None
        saves = self.process.saves()
        # The time until now has a step in it.
        ended_at = self.began_at
        paths: List[str] = []
        if saves is not None and saves.last is not None and saves.last[0] > self.began_at:
            ended_at, paths = saves.last
            self.folder = os.path.dirname(paths[0]) if paths else self.folder
        self.note_save(ended_at - self.began_at, size_of(paths))
        return step or 0

    def _exiting(self) -> None:
        if self.step_in_hand is not None and not self.process.ending.has_raised:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.settle(self._take_step_in_hand())


def _outlast_the_signal() -> None:
    """So that the script's files and loggers are closed. Its own handler still runs."""
    with suppress(ValueError):
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: None)

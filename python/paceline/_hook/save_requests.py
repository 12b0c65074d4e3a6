"""Has this rank save at the boundary between steps that the agents choose for all.

Their end is in training/save_requests.rs. An ordinary step writes the page once and reads it once.
"""

import atexit
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

from . import peers
from .agent import checkpoint_dir
from .deferred_sigterm import DeferredSigterm
from .protocol import News, Slot
from .saves import size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, List, NoReturn, Optional

    from .agent import Agent
    from .ending import Ending
    from .saves import Saves
    from .steps import Steps

ROUTINE, ASKED, STOP = 1, 2, 3
_PATIENCE_SECONDS = 5
_SECONDS_BETWEEN_LOOKS_AT_ROOM = 2
# For this save and the script's next, which may be a little larger.
_SAVES_TO_FIT = 2.2
# Until a save has been timed.
_BYTES_A_SECOND, _LEAST_SECONDS = 500e6, 0.1


class SaveRequests:
    def __init__(
        self,
        agent: "Agent",
        ending: "Ending",
        steps: "Steps",
        saves: "Callable[[], Optional[Saves]]",
    ) -> None:
        steps.open()
        self.agent, self.ending, self.steps, self.saves = agent, ending, steps, saves
        self.page = steps.page
        self.boundary, self.heard = 0, 0.0
        # The boundary to save at, and since when this rank has been held up for that.
        self.target: Optional[int] = None
        self.began_at = 0.0
        self.folder, self.size = ".", 0
        is_routine = os.environ.get("PACELINE_HOOK_SAVE_EVERY") == "on"
        self.next_look_at = 0.0 if is_routine else float("inf")
        # For a plain loop, which is saving until it asks again.
        self.step_in_hand: Optional[int] = None
        self.deferred: Optional[DeferredSigterm] = None

    def listen(self, folder: str, size: int) -> None:
        self.folder, self.size = folder, size
        page = self.page
        page[Slot.SAVE_SECONDS] = max(_LEAST_SECONDS, size / _BYTES_A_SECOND)
        page[Slot.IS_SAVE_MEASURED], page[Slot.SAVED_AT] = 0, time.monotonic()
        page[Slot.LISTENS_AMONG] = peers.world()
        if "PACELINE_HOOK_SLURM" in os.environ and self.deferred is None:
            with suppress(ValueError):
                self.deferred = DeferredSigterm()
        self.agent.send(News.LISTENS)

    def is_listening(self) -> bool:
        return self.page[Slot.LISTENS_AMONG] != 0

    def stop_listening(self) -> None:
        if self.is_listening() and self.step_in_hand is None:
            self.page[Slot.LISTENS_AMONG] = 0
            self._stop_deferring()
            self.heard = self.page[Slot.SAVE_REQUEST]
            self.settle(None)

    def _stop_deferring(self) -> None:
        deferred, self.deferred = self.deferred, None
        if deferred is not None:
            with suppress(ValueError):
                deferred.lift()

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
        self.boundary = page[Slot.BOUNDARY] = self.boundary + 1
        if self.steps.ended_at >= self.next_look_at:
            self.next_look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_ROOM
            page[Slot.LACKS_ROOM] = not self.has_room()
        if page[Slot.SAVE_REQUEST] != self.heard:
            self._await_decision()
        if self.target != self.boundary:
            return 0
        self.began_at = time.monotonic()
        return int(page[Slot.PURPOSE])

    def _await_decision(self) -> None:
        page, deadline = self.page, time.monotonic() + _PATIENCE_SECONDS
        while True:
            call, decision = page[Slot.SAVE_REQUEST], page[Slot.DECISION]
            is_late = page[Slot.IS_RELEASED] or time.monotonic() > deadline
            if page[Slot.SAVE_REQUEST] == call and (decision or is_late):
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
        page[Slot.SAVE_SECONDS], page[Slot.IS_SAVE_MEASURED] = seconds, 1
        page[Slot.SAVED_AT] = time.monotonic()
        if self.next_look_at < float("inf"):
            page[Slot.LACKS_ROOM] = not self.has_room()

    def settle(self, step: "Optional[int]") -> None:
        """With the step that is saved, if any is."""
        self.target = None
        self.page[Slot.SETTLED_STEP] = -1 if step is None else step
        self.page[Slot.SETTLED] = self.heard
        self.agent.send(News.LISTENS)

    def finish(self, step: int) -> None:
        """Settles after a save, and returns unless that was for a stop."""
        stops = self.page[Slot.PURPOSE] == STOP
        if stops:
            self.page[Slot.CAN_RESCUE] = 0
            self._stop_deferring()
            _outlast_the_signal()
        self.settle(step)
        if stops:
            self._exit()

    def _exit(self) -> "NoReturn":
        # Until all have saved, since a launcher above us would answer an exit by ending the others.
        while not self.page[Slot.IS_RELEASED]:
            time.sleep(0.001)
        self.ending.is_hurried = True
        sys.exit(128 + signal.SIGTERM)

    def ask(self) -> str:
        """This is `sys.paceline_should_save`."""
        if self.step_in_hand is not None:
            self.finish(self._take_step_in_hand())
        if not self.is_listening():
            self.listen(checkpoint_dir() or ".", 0)
            atexit.register(self._exiting)
        purpose = self.purpose_here()
        if not purpose:
            return ""
        self.step_in_hand = self.steps.step_to_save()
        return "stop" if purpose == STOP else "save"

    def _take_step_in_hand(self) -> int:
        step, self.step_in_hand = self.step_in_hand, None
        saves = self.saves()
        # The time until now has a step in it.
        ended_at = self.began_at
        paths: List[str] = []
        if saves is not None and saves.ended_at > self.began_at:
            ended_at, paths = saves.ended_at, saves.paths
            self.folder = os.path.dirname(paths[0]) if paths else self.folder
        self.note_save(ended_at - self.began_at, size_of(paths))
        return step or 0

    def _exiting(self) -> None:
        if self.step_in_hand is not None and not self.ending.has_raised:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.settle(self._take_step_in_hand())


def _outlast_the_signal() -> None:
    """So that the script's files and loggers are closed. Its own handler still runs."""
    with suppress(ValueError):
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: None)

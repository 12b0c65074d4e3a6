"""Keeps an attempt that the job has gone on without from replacing its successor's files.

An agent that is cut off cannot tell that from an outage of the coordinator. The files can, as each
attempt signs their dates. The agent reads those too, in signatures.rs.
"""

import os
import time

from .agent import Agent
from .protocol import News, Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional

_DATES_KEPT = 16
# A signature is the last five digits of a date in nanoseconds. Each attempt has two.
_DIGITS, _FIRST, _ATTEMPTS = 100_000, 73_100, 64
# Dates in milliseconds or seconds have no room for one.
_COARSE = 1_000_000


class Fence:
    def __init__(self, agent: Agent, page: "memoryview[float]", first_id: str) -> None:
        self.agent, self.page, self.began_at = agent, page, time.time()
        # Of the last files that this process wrote.
        self.dates: Dict[str, int] = {}
        _, attempt, _, run = first_id.split("-")
        self.number = (int(run[:8], 16) + int(attempt)) % _ATTEMPTS

    def is_in_doubt(self) -> bool:
        return 0 < self.page[Slot.IN_CONTACT_UNTIL] < time.monotonic()

    def sign(self, path: str, is_short: bool = False) -> "Optional[int]":
        """Gives the file's date. `is_short`: its save has only half of its usual pair so far."""
        self.dates.pop(path, None)
        if len(self.dates) >= _DATES_KEPT:
            del self.dates[next(iter(self.dates))]
        try:
            file = os.stat(path)
            date = self.dates[path] = file.st_mtime_ns
            signed = date - (date - _FIRST - self.number - _ATTEMPTS * is_short) % _DIGITS
            if date % _COARSE:
                os.utime(path, ns=(file.st_atime_ns, max(0, signed)))
                # The file system may have rounded it, or ignored it.
                kept = self.dates[path] = os.stat(path).st_mtime_ns
                if kept not in (signed, date):
                    os.utime(path, ns=(file.st_atime_ns, date))
                    self.dates[path] = os.stat(path).st_mtime_ns
        except OSError:
            pass
        return self.dates.get(path)

    def check(self, path: str) -> None:
        """Never returns if a later attempt has written there."""
        try:
            date = os.stat(path).st_mtime_ns if self.is_in_doubt() else 0
        except OSError:
            return
        signature = date % _DIGITS - _FIRST
        is_anothers = 0 <= signature < 2 * _ATTEMPTS and signature % _ATTEMPTS != self.number
        if is_anothers and date > self.began_at * 1e9:
            self.page[Slot.SAVING_UNTIL] = 0
            self.agent.send(News.OVERTAKEN, path)
            while True:
                time.sleep(60)

    def check_own(self) -> None:
        """At a step, which comes before whatever the script may open, rename or remove next."""
        for path in list(self.dates) if self.is_in_doubt() else ():
            self.check(path)

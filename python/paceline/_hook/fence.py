"""Keeps an attempt that the job has gone on without from replacing its successor's files.

An agent that is cut off cannot tell that from an outage of the coordinator. The files can.
"""

import os
import time
import zlib
from contextlib import suppress

from .agent import Agent
from .protocol import News, Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional

_DATES_KEPT = 16
# An attempt signs a file in the last five digits of its date, which is in nanoseconds.
_DIGITS, _SIGNATURES = 100_000, range(73_100, 73_164)


class Fence:
    def __init__(self, agent: Agent, page: "memoryview[float]") -> None:
        self.agent, self.page, self.began_at = agent, page, time.time()
        # Of the last files that this process wrote.
        self.dates: Dict[str, int] = {}
        run, attempt = os.getenv("PACELINE_RUN_ID", ""), os.getenv("PACELINE_ATTEMPT", "0")
        number = zlib.crc32(run.encode()) + int(attempt)
        self.signature = _SIGNATURES[number % len(_SIGNATURES)]

    def is_in_doubt(self) -> bool:
        return 0 < self.page[Slot.IN_CONTACT_UNTIL] < time.monotonic()

    def wrote(self, path: str) -> "Optional[int]":
        """Gives the file's date."""
        self.dates.pop(path, None)
        with suppress(OSError):
            file = os.stat(path)
            date = self.dates[path] = file.st_mtime_ns
            signed = max(0, date - (date - self.signature) % _DIGITS)
            os.utime(path, ns=(file.st_atime_ns, signed))
            self.dates[path] = os.stat(path).st_mtime_ns
        if len(self.dates) > _DATES_KEPT:
            del self.dates[next(iter(self.dates))]
        return self.dates.get(path)

    def check(self, path: str) -> None:
        """Never returns if a later attempt has written there."""
        try:
            date = os.stat(path).st_mtime_ns if self.is_in_doubt() else 0
        except OSError:
            return
        signature = date % _DIGITS
        if date > self.began_at * 1e9 and signature in _SIGNATURES and signature != self.signature:
            self.page[Slot.SAVING_UNTIL] = 0
            self.agent.send(News.OVERTAKEN, path)
            while True:
                time.sleep(60)

    def check_own(self) -> None:
        """At a step, which comes before whatever the script may open, rename or remove next."""
        for path in list(self.dates) if self.is_in_doubt() else ():
            self.check(path)

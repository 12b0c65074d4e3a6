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

# The longest by which IN_CONTACT_UNTIL is ahead of the coordinator's last word.
_LEASE_SECONDS = 6
_DATES_KEPT = 16
# To tell a peer's file from a successor's, ranks sign the last five digits of its date, in ns.
_DIGITS, _SIGNATURES = 100_000, range(73_100, 73_164)


class Fence:
    def __init__(self, agent: Agent, page: "memoryview[float]", has_peers: bool) -> None:
        self.agent, self.page, self.began_at = agent, page, time.time()
        # Of the last files that this process wrote.
        self.dates: Dict[str, int] = {}
        # Whether others may write them too, as when every rank saves to one name.
        self.is_shared = has_peers or os.getenv("WORLD_SIZE", "1") != "1"
        run, attempt = os.getenv("PACELINE_RUN_ID", ""), os.getenv("PACELINE_ATTEMPT", "0")
        number = zlib.crc32(run.encode()) + int(attempt)
        self.signs, self.signature = self.is_shared, _SIGNATURES[number % len(_SIGNATURES)]

    def is_in_doubt(self) -> bool:
        return 0 < self.page[Slot.IN_CONTACT_UNTIL] < time.monotonic()

    def wrote(self, path: str) -> "Optional[int]":
        """Gives the file's date."""
        self.dates.pop(path, None)
        with suppress(OSError):
            file = os.stat(path)
            date = self.dates[path] = file.st_mtime_ns
            if self.signs:
                date -= (date - self.signature) % _DIGITS
                os.utime(path, ns=(file.st_atime_ns, date))
                self.dates[path] = os.stat(path).st_mtime_ns
        if len(self.dates) > _DATES_KEPT:
            del self.dates[next(iter(self.dates))]
        return self.dates.get(path)

    def check(self, path: str) -> None:
        """Never returns if another attempt has written there."""
        with suppress(OSError):
            self.check_date(path, os.stat(path).st_mtime_ns)

    def check_date(self, path: str, date: int) -> None:
        if date == self.dates.get(path) or date < self.began_at * 1e9:
            return
        silence = time.monotonic() - self.page[Slot.IN_CONTACT_UNTIL] + _LEASE_SECONDS
        is_signed = date % _DIGITS in _SIGNATURES and date % _DIGITS != self.signature
        if not self.is_in_doubt():
            self.is_shared = True
        elif is_signed or (not self.is_shared and date > (time.time() - silence) * 1e9):
            self.page[Slot.SAVING_UNTIL] = 0
            self.agent.send(News.OVERTAKEN, path)
            while True:
                time.sleep(60)

    def check_own(self) -> None:
        """At a step, which comes before whatever the script may open, rename or remove next."""
        for path in list(self.dates):
            self.check(path)

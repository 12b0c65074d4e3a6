"""Keeps an attempt that the job has gone on without from replacing its successor's files.

An agent that is cut off cannot tell that from an outage of the coordinator. The files can.
"""

import os
import time
from contextlib import suppress

from .agent import Agent
from .protocol import News, Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional

# The longest by which IN_CONTACT_UNTIL is ahead of the coordinator's last word.
_LEASE_SECONDS = 6
_DATES_KEPT = 16


class Fence:
    def __init__(self, agent: Agent, page: "memoryview[float]", has_peers: bool) -> None:
        self.agent, self.page, self.began_at = agent, page, time.time()
        # Of the last files that this process wrote.
        self.dates: Dict[str, int] = {}
        # Whether others write them too, as when every rank saves to one name. Until it has saved
        # while in contact, a rank with peers cannot know.
        self.is_shared: Optional[bool] = None if has_peers else False

    def is_in_doubt(self) -> bool:
        return 0 < self.page[Slot.IN_CONTACT_UNTIL] < time.monotonic()

    def wrote(self, path: str, date: int) -> None:
        self.dates.pop(path, None)
        self.dates[path] = date
        if len(self.dates) > _DATES_KEPT:
            del self.dates[next(iter(self.dates))]

    def check(self, path: str) -> None:
        """Never returns if another attempt has written there."""
        with suppress(OSError):
            self.check_date(path, os.stat(path).st_mtime_ns)

    def check_date(self, path: str, date: int) -> None:
        if date == self.dates.get(path) or date < self.began_at * 1e9 or self.is_shared:
            return
        silence = time.monotonic() - self.page[Slot.IN_CONTACT_UNTIL] + _LEASE_SECONDS
        if not self.is_in_doubt():
            self.is_shared = True
        elif self.is_shared is not None and date > (time.time() - silence) * 1e9:
            self.page[Slot.SAVING_UNTIL] = 0
            self.agent.send(News.OVERTAKEN, path)
            while True:
                time.sleep(60)

    def check_own(self) -> None:
        """At a step, which comes before whatever the script may open, rename or remove next."""
        for path in list(self.dates):
            self.check(path)
        if self.is_shared is None and not self.is_in_doubt():
            self.is_shared = False

"""When to save, where no agent says so. Rank 0 decides for all, and is asked only rarely."""

import json
import math
import time

from .._hook import peers

# As the agent's, in crates/model/src/saving.rs.
_PRIOR_SECONDS, _SHARE = 600, 0.03
_LEAST_SECONDS = 1.0


class Schedule:
    def __init__(self) -> None:
        self.began = self.saved_at = self.asked_at = time.monotonic()
        # The first save comes early. It shows what a save costs, and that the folder can take one.
        self.interval = _LEAST_SECONDS
        self.boundary, self.asked_boundary, self.next_question = 0, 0, 1

    def is_due(self) -> bool:
        self.boundary += 1
        if self.boundary < self.next_question:
            return False
        now, made = time.monotonic(), self.boundary - self.asked_boundary
        left = self.saved_at + self.interval - now
        # The steps may get slower, so it asks again well before the time is up.
        wait = min(2 * made, int(max(left, 0) / 2 * made / max(now - self.asked_at, 1e-9)))
        answer = peers.rank_0s(peers.unique("loop/due"), json.dumps([left <= 0, max(1, wait)]))
        is_due, wait = json.loads(answer)
        self.asked_at, self.asked_boundary = now, self.boundary
        self.next_question = self.boundary + wait
        return bool(is_due)

    def note_save(self, seconds: float) -> None:
        self.saved_at = time.monotonic()
        best = math.sqrt(2 * seconds * (_PRIOR_SECONDS + self.saved_at - self.began))
        self.interval = max(best, seconds * (1 - _SHARE) / _SHARE, _LEAST_SECONDS)

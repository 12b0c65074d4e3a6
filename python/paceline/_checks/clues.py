"""Sends what a check has seen, with the script's line."""

import sys
import zlib

from .._hook.protocol import News
from .._hook.stacks import own_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Set

    from .._hook.process import Process

# The first ranks of a group are enough, as a mistake in a script is every rank's. These span
# two machines, for a script that splits its data by the local rank.
_WITNESSES = 17


def is_witness(group: "Any") -> bool:
    return bool(group.size() > 1 and group.rank() < _WITNESSES)


def members(group: "Any") -> object:
    """It is the same on all of them."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    return sorted(world.pg_group_ranks.get(group, ()))


def _digest(value: object) -> int:
    data = repr(value).encode()
    return zlib.crc32(data) << 32 | zlib.adler32(data)


class Clues:
    def __init__(self, process: "Process") -> None:
        self.process, self.steps = process, process.steps
        self.told: Set[str] = set()

    def step(self) -> int:
        """The number of the step under way."""
        return self.steps.step_to_save() + 1

    def send(self, kind: str, step: int, place: str = "") -> None:
        """For a fault that this rank alone can tell."""
        if kind not in self.told:
            self.told.add(kind)
            head = f"{News.CLUE} {kind} {self.process.rank} {step}"
            self.process.agent.send(head, place or own_line())

    def compare(self, kind: str, step: int, place: str, alike: object, unlike: object) -> None:
        """For one that shows in two ranks with the same `alike` and another `unlike`."""
        head = f"{News.CLUE} {kind} {self.process.rank} {step} {_digest(alike)} {_digest(unlike)}"
        self.process.agent.send(head, place)

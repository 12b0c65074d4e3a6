"""What the schedule must know of a case."""

from dataclasses import dataclass
from typing import Callable


@dataclass
class Case:
    name: str
    check: Callable
    needs_gpu: bool = False
    # Names in `Machine.has`.
    needs: tuple = ()
    # It starts early, so that the others run meanwhile.
    is_long: bool = False
    # It times the ranks, which other cases would disturb.
    is_alone: bool = False


def case(**traits):
    return lambda check: Case(check.__name__, check, **traits)

"""Rare questions that all ranks must answer alike. They use the store, and no collective."""

import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional, Tuple

_asked: "Dict[str, int]" = {}
# For a world that is not torch's: its size, and its own `first`.
other: "Optional[Tuple[int, Callable[[str, str], str]]]" = None


def _c10d() -> "Any":
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if c10d is not None and c10d.is_initialized() else None


def world() -> int:
    return int(_c10d().get_world_size()) if _c10d() else other[0] if other else 1


def rank() -> int:
    return int(_c10d().get_rank()) if _c10d() else 0


def unique(question: str) -> str:
    """For a question that all ranks ask again and again."""
    _asked[question] = _asked.get(question, 0) + 1
    return f"{question}/{_asked[question]}"


def _store() -> "Any":
    # MPI's groups have none.
    return (
        _c10d()._get_default_store()
        if _c10d() and world() > 1 and _c10d().get_backend() != "mpi"
        else None
    )


def first(question: str, answer: str) -> str:
    """The answer of whichever rank came first."""
    if other and not _c10d():
        return other[1](f"paceline/{question}", answer)
    store = _store()
    return store.compare_set(f"paceline/{question}", "", answer).decode() if store else answer


def of_rank(which: int, question: str, answer: str) -> str:
    store = _store()
    if store and rank() == which:
        store.set(f"paceline/{question}", answer)
    return store.get(f"paceline/{question}").decode() if store else answer


def rank_0s(question: str, answer: str) -> str:
    return of_rank(0, question, answer)


def gather(question: str, answer: bytes) -> "List[bytes]":
    """On rank 0 it gives every rank's. The others do not wait, and get none."""
    store, key = _store(), f"paceline/{unique(question)}"
    if not store:
        return [answer]
    if rank():
        store.set(f"{key}/{rank()}", answer)
        return []
    answers = [answer, *(store.get(f"{key}/{it}") for it in range(1, world()))]
    for it in range(1, world()):
        # A store in a file may not be able to.
        with suppress(RuntimeError):
            store.delete_key(f"{key}/{it}")
    return answers


def are_alike(question: str, answer: str) -> bool:
    """It waits for all ranks."""
    store, key = _store(), f"paceline/{question}"
    if not store:
        return True
    store.add(f"{key}/others", int(first(question, answer) != answer))
    if store.add(f"{key}/answers", 1) == world():
        store.set(f"{key}/all", "1")
    store.get(f"{key}/all")
    return not store.add(f"{key}/others", 0)

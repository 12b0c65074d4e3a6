"""Finds Trainer's checkpoints in its output folder."""

import json
import os
import re
import shutil
from contextlib import suppress

from ..._hook.agent import given_step, is_partial
from ..._hook.resuming import Found, read_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator, List, Optional

    from ..._hook.resuming import Mark

MARK = "paceline.json"
# For a survivor's save of a step that the script may save too. The Hub's upload skips such a name.
ASIDE = "_paceline"


def steps_in(folder: str) -> "List[int]":
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [int(it[11:]) for it in names if re.fullmatch(r"checkpoint-[1-9]\d*", it)]


def _mark_of(path: str) -> "Optional[Mark]":
    with suppress(OSError), open(f"{path}/{MARK}", "rb") as file:
        return read_mark(file.read())
    return None


def kind_of(path: str) -> object:
    return (_mark_of(path) or {}).get("kind")


def find(folder: str) -> "Iterator[Found]":
    yield from _find_in(folder, 0)
    # A resume from the script's own of the same step could leave out an epoch's end.
    yield from _find_in(os.path.join(folder, ASIDE), 0.5)


def _find_in(folder: str, lead: float) -> "Iterator[Found]":
    for step in steps_in(folder):
        path = os.path.join(folder, f"checkpoint-{step}")
        with suppress(OSError, ValueError), open(f"{path}/trainer_state.json", "rb") as state:
            names, mark = os.listdir(path), _mark_of(path)
            # With `save_only_model` there are none.
            ranks = sum(it.startswith("rng_state") for it in names)
            is_marked_torn = "checkpoint-is-incomplete.txt" in names
            needed = mark["ranks"] if mark and not (is_partial() and step == given_step()) else 1
            if not is_marked_torn and ranks >= needed and json.load(state):
                yield Found(path, mark, step + lead)


def newest(folder: str) -> "Optional[str]":
    last = max(find(folder), key=lambda it: it.age, default=None)
    return last.path if last else None


def last_aside(folder: str) -> "Optional[str]":
    """If it is the newest of all. Most jobs have none, and need no checkpoint read."""
    aside = os.path.join(folder, ASIDE)
    last = newest(folder) if os.path.isdir(aside) else None
    return last if last and os.path.dirname(last) == aside else None


def remove_aside(folder: str, last_step: int) -> None:
    aside = os.path.join(folder, ASIDE)
    for step in steps_in(aside):
        if step <= last_step:
            shutil.rmtree(os.path.join(aside, f"checkpoint-{step}"), ignore_errors=True)
    with suppress(OSError):
        os.rmdir(aside)

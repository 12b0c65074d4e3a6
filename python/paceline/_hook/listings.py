"""Keeps our files out of the program's listings, as scripts take any entry for a checkpoint.

There can be some after a failure, in --checkpoint-dir, and while a thread saves.
"""

import os

from . import facts
from .patching import StandIn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, List

# Every name of ours in the script's folders begins so.
OURS = ".paceline"
# But for a checkpoint of Keras, which the agent is to copy like any other.
KERAS = "paceline-keras-"


class _Entries:
    def __init__(self, entries: "Any") -> None:
        self.entries, self.close = (it for it in entries if not _is_ours(it.name)), entries.close

    def __iter__(self) -> "Iterator[Any]":
        return self.entries

    def __next__(self) -> "Any":
        return next(self.entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_ours(name: "Any") -> bool:
    return os.fsdecode(name).startswith((OURS, KERAS))


def hide(everywhere: bool) -> None:
    """A second call takes the place of the first."""

    def may_have_ours(path: "Any") -> bool:
        # shutil.rmtree lists by descriptor, and must see all that is there.
        return not isinstance(path, int) and (
            everywhere or os.path.lexists(f"{os.fsdecode(path or '.')}/{OURS}")
        )

    def listdir(call: "Callable[[], List[Any]]", path: object = None, *_: object) -> "List[Any]":
        names = call()
        facts.note_listing(path)
        is_text = names and isinstance(names[0], str)
        if not may_have_ours(path) or (is_text and "paceline" not in "".join(names)):
            return names
        return [it for it in names if not _is_ours(it)]

    def scandir(call: "Callable[[], object]", path: object = None, *_: object) -> object:
        entries = call()
        facts.note_listing(path)
        return _Entries(entries) if may_have_ours(path) else entries

    for name, around in [("listdir", listdir), ("scandir", scandir)]:
        present = getattr(os, name)
        if isinstance(present, StandIn):
            present.around = around
        else:
            StandIn(os, name, around)
    facts.watch_listings()


def open_files() -> "Iterator[str]":
    for number in os.listdir("/proc/self/fd"):
        try:
            yield os.readlink(f"/proc/self/fd/{number}")
        except OSError:
            pass

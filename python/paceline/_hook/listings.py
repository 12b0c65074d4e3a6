"""Keeps our folder out of the program's listings.

Scripts take the last entry of their output folder for a checkpoint, or any entry for a sign of one.
"""

import errno
import os

from .patching import StandIn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, List

HOME = ".paceline"
_NAMES: "Dict[type, object]" = {str: HOME, bytes: HOME.encode()}


class _Entries:
    def __init__(self, entries: "Any") -> None:
        self.entries, self.close = entries, entries.close

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> "Any":
        entry = next(self.entries)
        return next(self.entries) if entry.name == _NAMES[type(entry.name)] else entry

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listdir(call: "Callable[[], List[Any]]", path: object = None, *_: object) -> "List[Any]":
    names = call()
    if names and not isinstance(path, int) and _NAMES[type(names[0])] in names:
        names.remove(_NAMES[type(names[0])])
    return names


def _scandir(call: "Callable[[], object]", path: object = None, *_: object) -> object:
    # shutil.rmtree lists by descriptor, and must see all that is there.
    return call() if isinstance(path, int) else _Entries(call())


def in_spite_of_home(call: "Callable[[], object]", folder: "Any") -> object:
    """For a call that needs `folder` to be empty, as the program takes it to be."""
    try:
        return call()
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or os.listdir(folder):
            raise
        home = os.path.join(os.fsdecode(folder), HOME)
        if os.path.exists(os.path.join(home, "set-aside")):
            raise
    import shutil

    shutil.rmtree(home, ignore_errors=True)
    return call()


def _rmdir(call: "Callable[[], object]", *values: object) -> object:
    return in_spite_of_home(call, *values) if len(values) == 1 else call()


def open_files() -> "Iterator[str]":
    for number in os.listdir("/proc/self/fd"):
        yield os.path.realpath(f"/proc/self/fd/{number}")


def hide_home() -> None:
    StandIn(os, "listdir", _listdir)
    StandIn(os, "scandir", _scandir)
    StandIn(os, "rmdir", _rmdir)

"""Second names for a server's files of shared memory, so that they outlive the attempt.

DGL removes the first names as a server ends. The agent removes these as it exits, in host/shm.rs.
"""

import os
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import List, Set

_FOLDER, _PREFIX, _WRITTEN = "/dev/shm/", "paceline-kept-", ".written"


def _mapped() -> "Set[str]":
    with open("/proc/self/maps") as maps:
        names = {line.rstrip("\n").partition(" " + _FOLDER)[2] for line in maps}
    return {it for it in names if it and os.path.isfile(_FOLDER + it)}


def _is_same(path: str, other: str) -> bool:
    return os.path.exists(path) and os.path.samefile(path, other)


def mark_written(name: str) -> None:
    """For a file of the machine's first server, which has all the features."""
    link = f"{_FOLDER}{_PREFIX}0-{name}"
    with suppress(FileNotFoundError):
        os.rename(link, link + _WRITTEN)


class KeptMemory:
    def __init__(self, server: int) -> None:
        """Before that server of the machine loads. What an earlier one has kept goes first."""
        self.prefix = f"{_PREFIX}{server}-"
        for link in (it for it in os.listdir(_FOLDER) if it.startswith(self.prefix)):
            name = link[len(self.prefix) :].replace(_WRITTEN, "")
            if _is_same(_FOLDER + name, _FOLDER + link):
                os.remove(_FOLDER + name)
            os.remove(_FOLDER + link)
        self.before = _mapped()
        self.names: List[str] = []

    def _link(self, name: str) -> str:
        return _FOLDER + self.prefix + name

    def keep(self) -> None:
        """Once it has loaded. OpenMP's file belongs to the process."""
        self.names = sorted(it for it in _mapped() - self.before if not it.startswith("__KMP_"))
        for name in self.names:
            os.link(_FOLDER + name, self._link(name))

    def drop(self) -> None:
        """No copy will need them."""
        for name in self.names:
            os.remove(self._link(name))

    def written(self) -> "List[str]":
        return [it for it in self.names if os.path.exists(self._link(it) + _WRITTEN)]

    def restore(self) -> None:
        """Call it once those that were written to are as they were."""
        for name in self.written():
            os.rename(self._link(name) + _WRITTEN, self._link(name))
        for name in self.names:
            if not _is_same(_FOLDER + name, self._link(name)):
                draft = self._link(".new")
                os.link(self._link(name), draft)
                os.replace(draft, _FOLDER + name)
                # If another server has just put the same file there, that rename did nothing.
                with suppress(FileNotFoundError):
                    os.remove(draft)

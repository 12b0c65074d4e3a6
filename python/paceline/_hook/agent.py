"""The pipe to the agent. Its other end is in supervisor/hook.rs."""

import os

from .protocol import News

# A write to a pipe of at most this many bytes is never mixed with another's.
_ATOMIC_WRITE = 4096
_SUMMARY_BYTES = 900


def _encode(text: str) -> bytes:
    return text.replace("\0", " ").encode("utf-8", "replace")


def write_whole(path: str, content: bytes) -> None:
    """Neither a reader nor a kill leaves half of it."""
    with open(path + ".new", "wb") as file:
        file.write(content)
    os.replace(path + ".new", path)


def is_restart() -> bool:
    return os.environ.get("PACELINE_ATTEMPT", "0") != "0"


def _about_saves(place: int) -> str:
    return os.environ.get("PACELINE_HOOK_SAVES", " 0  ").split(" ", 3)[place]


def given_step() -> int:
    """Of the checkpoint that the attempt was given."""
    return int(_about_saves(1))


def has_snapshots() -> bool:
    """Whether the agent copies or uploads the saves."""
    return "s" in _about_saves(2)


def is_partial() -> bool:
    """Whether this disk has only its own files of that checkpoint, and rank 0's."""
    return "p" in _about_saves(2)


def checkpoint_dir() -> str:
    """--checkpoint-dir, or nothing."""
    return _about_saves(3)


class Agent:
    def __init__(self) -> None:
        self.tag, signal, namespace, self.folder = os.environ["PACELINE_HOOK"].split(" ", 3)
        self.stack_signal, self.pid_namespace = int(signal), int(namespace)
        # Whom the messages are about.
        self.pid = os.getpid()
        self._path = os.path.join(self.folder, "events")
        self._given_up = {""}
        self._open()

    def _open(self) -> None:
        """It stays open, as a process may run out of files, and /tmp may be emptied."""
        self._pipe = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._pipe, True)
        self._identity = os.fstat(self._pipe)

    def pipe(self) -> int:
        try:
            now = os.fstat(self._pipe)
        except OSError:
            now = None
        # The program may have closed our descriptor, and given its number to a file of its own.
        if now is None or not os.path.samestat(now, self._identity):
            self._open()
        elif now.st_nlink == 0 and os.path.exists(self._path):
            # The agent has made it anew.
            self._open()
        return self._pipe

    def head(self, kind: str) -> bytes:
        return b"\0" + _encode(f"{self.tag} {self.pid} {kind}\n")

    def send(self, kind: str, summary: str = "", detail: str = "") -> None:
        head = self.head(kind) + _encode(summary.replace("\n", "\r"))[:_SUMMARY_BYTES] + b"\n"
        try:
            os.write(self.pipe(), head + _encode(detail)[len(head) - _ATOMIC_WRITE :])
        except OSError:
            pass

    def tell_of(self, feature: str, why_off: str = "") -> None:
        self.send(News.FEATURE, feature, why_off)

    def give_up(self, feature: str, error: Exception) -> None:
        if feature not in self._given_up:
            self._given_up.add(feature)
            self.send(News.CANNOT, feature, f"{type(error).__name__}: {error}")

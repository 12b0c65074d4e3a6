"""What this process saves and loads, as lines of JSON. The agent reads them in journal.rs.

They are in the agent's state folder. With --checkpoint-dir they are there, to outlive the agent.
"""

import json
import os
import threading
import time
from contextlib import suppress

from . import drafts
from .agent import Agent, checkpoint_dir, has_snapshots
from .listings import OURS
from .protocol import Feature, News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

_VERSION = 1
# A script may save at every step for weeks, so only the last two files of this size are kept.
_FILE_BYTES = 1 << 20
# The agent reads a little later than it is told to, and so sees what follows within this time too.
_NEWS_SECONDS = 0.02

encode = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
quote = json.encoder.encode_basestring_ascii


def header(save_id: str, rank: int) -> str:
    return encode({"version": _VERSION, "id": save_id, "rank": rank})


class Journal:
    def __init__(self, agent: Agent, rank: int) -> None:
        self._ids, given = os.environ["PACELINE_HOOK_SAVES"].partition(" ")[0], checkpoint_dir()
        self.has_snapshots = has_snapshots()
        # --checkpoint-dir, or nothing.
        self.root = given and os.path.realpath(given)
        self.folder = f"{self.root}/{OURS}" if given else os.path.realpath(agent.folder)
        self.agent, self.rank, self.token = agent, rank, os.urandom(4).hex()
        self._number, self._path, self._room, self._told_at = -1, "", 0, 0.0
        # A signal handler may save in the midst of a line.
        self._lock = threading.RLock()
        # Nothing can be renamed in --checkpoint-dir, so the saves there are left alone.
        self.is_off = False
        if given:
            self._try_a_rename()

    def _try_a_rename(self) -> None:
        names = [f"{self.folder}/journal/{it}-{self.token}" for it in ("before", "after")]
        try:
            open(names[0], "w").close()
            drafts.rename(*names)
        except OSError as error:
            if drafts.is_not_offered(error):
                self.is_off = True
                self.cannot_rename(self.root)
        for it in names:
            drafts.discard(it)

    def cannot_rename(self, folder: str) -> None:
        why = f"the disk of {folder} renames no file, so saves are written as under torchrun"
        self.agent.give_up(Feature.GUARD_SAVES, OSError(f"{why}; a kill would tear one"))

    def id_of(self, count: int) -> str:
        return self._ids.replace("#", str(count))

    def name_of(self, path: str) -> "Optional[str]":
        """How the journal spells this real path. With --checkpoint-dir it has no other paths."""
        if not self.root:
            return path
        if self.is_off:
            return None
        return path[len(self.root) + 1 :] if f"{path}/".startswith(f"{self.root}/") else None

    def add(self, line: str, is_urgent: bool = False) -> None:
        if self.is_off:
            return
        try:
            with self._lock:
                self._append(line)
        except OSError as error:
            self.agent.give_up("keep a journal of the saves", error)
        if is_urgent or time.monotonic() > self._told_at + _NEWS_SECONDS:
            self._told_at = time.monotonic()
            self.agent.send(News.JOURNAL)

    def _append(self, line: str) -> None:
        """No descriptor stays open: the script may close it, and get its number for a file.

        And on NFS, a close is what shows the line to other machines.
        """
        # After an error it begins another file.
        room, self._room, file = self._room, 0, None
        if room > 0:
            # The script may have emptied the folder.
            with suppress(FileNotFoundError):
                file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        if file is None:
            self._number, room = self._number + 1, _FILE_BYTES
            stem = f"{self.folder}/journal/{self.id_of(0)}.{self.token}."
            os.makedirs(os.path.dirname(stem), exist_ok=True)
            with suppress(OSError):
                os.remove(f"{stem}{self._number - 2:06}")
            self._path, line = (
                f"{stem}{self._number:06}",
                f"{header(self.id_of(0), self.rank)}\n{line}",
            )
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._room = room - os.write(file, f"{line}\n".encode())
        finally:
            os.close(file)

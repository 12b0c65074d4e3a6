"""The lock around an extension's build is a bare file, in all but the newest torch.

If its holder is stopped, every later build would wait for ever. So the holder tells the agent,
which removes it after the attempt, and signs it in case that agent is lost too.
"""

import fcntl
import os
from contextlib import suppress

from .agent import Agent
from .patching import Patches
from .protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def guard(patches: Patches, agent: Agent, baton: "Any") -> None:
    def acquire_and_tell(acquire: "Callable[..., object]", lock: "Any") -> object:
        path = os.path.abspath(lock.lock_file_path)
        run, attempt = os.environ.get("PACELINE_RUN_ID"), os.environ.get("PACELINE_ATTEMPT")
        with suppress(Exception):
            _remove_if_stale(path, str(run), int(str(attempt)))
        is_held = acquire(lock)
        if is_held:
            agent.send(News.MADE, path)
            with suppress(OSError), open(path, "w") as file:
                file.write(f"{run} {attempt}" if run else "")
        return is_held

    def tell(lock: "Any") -> None:
        # First, since afterwards the name may be another's lock.
        agent.send(News.REMOVES, os.path.abspath(lock.lock_file_path))

    patches.around(baton, "try_acquire", acquire_and_tell)
    patches.before(baton, "release", tell)


def _remove_if_stale(path: str, run: str, attempt: int) -> None:
    with open(path, "r+") as file:
        # Other ranks do the same, and one of them may have a new lock there by now.
        fcntl.flock(file, fcntl.LOCK_EX)
        its_run, its_attempt = file.read().split()
        is_there = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        if is_there and its_run == run and int(its_attempt) < attempt:
            os.remove(path)

"""A copy of a server that has loaded its data, parked to be that server in the next attempt.

The copy shares all its memory. In its turn it makes the next copy, and returns to the script.
"""

import os
import random
import sys
from pathlib import Path

from . import forked_interpreter
from .import_log import is_installed
from .protocol import News
from .warm import apply_changes, await_attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Dict, List, Optional

    from .kept_memory import KeptMemory
    from .process import Process


def stamps(paths: "List[str]") -> "Dict[str, object]":
    files = {it: os.stat(it) for it in paths if os.path.exists(it)}
    return {it: (file.st_ino, file.st_size, file.st_mtime_ns) for it, file in files.items()}


class Keeper:
    def __init__(
        self,
        process: "Process",
        memory: "KeptMemory",
        files: "Dict[str, object]",
        prefix: str,
        reload: "Callable[[List[str]], None]",
    ) -> None:
        """The load has read the `files`, stamped before it, and the variables with `prefix`."""
        self.process, self.agent, self.memory = process, process.agent, memory
        self.prefix, self.reload, self.supervisor = os.fsencode(prefix), reload, os.getppid()
        modules = (getattr(it, "__dict__", {}).get("__file__") for it in list(sys.modules.values()))
        own = (it for it in modules if isinstance(it, str) and not is_installed(it))
        self.files = [os.path.abspath(it) for it in [*files, *own] if "/paceline/_" not in it]
        self.stamps = {**stamps(self.files), **files}

    def fork(self) -> None:
        """It returns at once, and in each copy when that copy's attempt begins."""
        if os.getsid(0) != os.getpid():
            return self._decline("the agent did not start its Python directly")
        self.memory.keep()
        # Python seeds it anew in a forked process, though the script may have seeded it.
        state = random.getstate()
        orders = self._copy()
        while orders is not None:
            try:
                self._await_turn(orders)
                orders = self._copy()
            except BaseException as error:
                sys.stderr.write(f"Paceline's copy of the server cannot go on: {error!r}\n")
                os._exit(1)
        random.setstate(state)

    def _decline(self, why: str) -> None:
        self.agent.send(News.WARNS, f"a restart will load the partition again, as {why}")

    def _copy(self) -> "Optional[int]":
        orders = forked_interpreter.fork(self.agent, self.supervisor, is_loaded=True)
        others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        if orders is None and others:
            self.memory.drop()
            names = {Path(f"/proc/self/task/{it}/comm").read_text().strip() for it in others}
            self._decline(f"the server has other threads: {', '.join(sorted(names))}")
        return orders

    def _await_turn(self, orders: int) -> None:
        self.agent.send(News.PARKED)
        command, arguments, changes = await_attempt(orders)
        environment = self.process.environment or {}
        tag = f"{self.agent.tag} {os.environ['PACELINE_HOOK'].split(' ', 1)[1]}"
        changes[b"PACELINE_HOOK"] = os.fsencode(tag)
        apply_changes(changes, environment)
        try:
            why = self._obstacle(arguments, [it for it in changes if it.startswith(self.prefix)])
            written = [] if why else self.memory.written()
            if written:
                self.reload(written)
                text = f"{len(written)} of the features may have been written to"
                self.agent.send(News.SAYS, f"{text}, and have been loaded again")
            if not why:
                self.memory.restore()
        except Exception as error:
            why = f"it met {type(error).__name__}: {error}"
        if why:
            self.agent.send(News.COLD, why)
            os.chdir(self.process.folder)
            os.execvpe(command[0], command, environment)
        apply_changes(changes, os.environb)
        self.process.take_over()

    def _obstacle(self, arguments: "List[str]", variables: "List[bytes]") -> str:
        now = stamps(self.files)
        changed = [*map(os.fsdecode, variables)]
        changed += [it for it in self.files if now.get(it) != self.stamps.get(it)]
        changed += ["its command"] * (arguments != self.process.arguments)
        return f"{changed[0]} has changed since the partition was loaded" if changed else ""

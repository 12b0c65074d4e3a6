"""Python's own library."""

import fcntl
import os
from contextlib import ExitStack, suppress

from .._hook.patching import Patches
from .._hook.process import Process
from .._hook.protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def shared_memory(patches: Patches, process: Process, module: "Any") -> None:
    def opened(_: int, name: str, flags: int, *__: object, **___: object) -> None:
        if flags & os.O_EXCL:
            process.agent.send(News.MADE, "/dev/shm" + name)

    def unlinked(_: None, name: str) -> None:
        process.agent.send(News.REMOVES, "/dev/shm" + name)

    patches.after(module._posixshmem, "shm_open", opened)
    patches.after(module._posixshmem, "shm_unlink", unlinked)


def debugger(patches: Patches, _: Process, module: "Any") -> None:
    """Ranks that stop at one breakpoint read one terminal, so they take turns at its prompt."""

    def in_turn(interact: "Callable[..., object]", *arguments: object, **options: object) -> object:
        if not os.isatty(0):
            return interact(*arguments, **options)
        with ExitStack() as turn:
            with suppress(OSError):
                terminal = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NOCTTY)
                turn.callback(os.close, terminal)
                fcntl.flock(terminal, fcntl.LOCK_EX)
            return interact(*arguments, **options)

    patches.around(module.Pdb, "interaction", in_turn)


PATCHES = {"multiprocessing.shared_memory": shared_memory, "pdb": debugger}

"""Python's own library."""

import errno
import fcntl
import os
from contextlib import ExitStack, suppress

from .._hook.agent import checkpoint_dir
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_REMOVAL_TRIES = 20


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


def removal(patches: Patches, _: Process, module: "Any") -> None:
    """A script may remove --checkpoint-dir, as Keras does, while the agent writes in it."""

    def remove(rmtree: "Callable[..., object]", *arguments: object, **options: object) -> object:
        path: Any = argument(arguments, options, 0, "path")
        folder = os.path.realpath(os.fsdecode(path))
        has_ours = f"{os.path.realpath(checkpoint_dir())}/".startswith(f"{folder}/")
        for _ in range(_REMOVAL_TRIES * has_ours):
            try:
                return rmtree(*arguments, **options)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.ENOENT) or not os.path.isdir(folder):
                    raise
        return rmtree(*arguments, **options)

    if checkpoint_dir():
        patches.around(module, "rmtree", remove)


PATCHES = {"multiprocessing.shared_memory": shared_memory, "pdb": debugger, "shutil": removal}

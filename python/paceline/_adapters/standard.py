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


def pools(patches: Patches, process: Process, module: "Any") -> None:
    """A broken pool does not say what became of its worker. torch_xla spawns its ranks so."""

    def breaking(manager: "Any", *_: object, **__: object) -> None:
        import signal

        workers = {it.sentinel: it for it in list(manager.processes.values())}
        for worker in map(workers.__getitem__, module.mp.connection.wait(workers, 0)):
            worker.join(1)
            if (worker.exitcode or 0) < 0:
                how = f"was killed by {signal.Signals(-worker.exitcode).name}"
                process.agent.send(
                    News.WARNS, f"a worker of a process pool (pid {worker.pid}) {how}"
                )

    # Python has it from 3.9 on.
    if hasattr(module, "_ExecutorManagerThread"):
        patches.before(module._ExecutorManagerThread, "terminate_broken", breaking)


PATCHES = {
    "multiprocessing.shared_memory": shared_memory,
    "pdb": debugger,
    "concurrent.futures.process": pools,
}

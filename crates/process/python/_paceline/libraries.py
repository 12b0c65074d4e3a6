"""What the hook does in each library, once the program imports it.

Where a library is not as expected here, it is left alone.
"""

import os
import sys

from .imports import AfterImport, after
from .process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Patch = Callable[[Process, Any], None]


def _torch_groups(process: Process, module: "Any") -> None:
    def changed(_: None, group: "Any") -> None:
        if group is None:
            process.left()
        else:
            process.joined(group.rank(), group.size())

    after(module, "_update_default_pg", changed)
    after(module, "rendezvous", lambda _, url, *__, **___: process.meets(url))


def _torch_steps(process: Process, module: "Any") -> None:
    def stepped(*_: object) -> None:
        try:
            process.stepped()
        except Exception:
            pass

    # torch.compile would warn of a hook that it tried to trace.
    untraced = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
    module.register_optimizer_step_post_hook(untraced(stepped))


def _torch_build_lock(process: Process, module: "Any") -> None:
    from . import build_lock

    build_lock.guard(process.agent, module.FileBaton)


def _torchrun_grace(_: Process, module: "Any") -> None:
    """An older torchrun reads no variable, and kills its workers after 30 s."""
    if module.PContext.close.__defaults__ == (None, 30):
        module.PContext.close.__defaults__ = (
            None,
            int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]),
        )


def _shared_memory(process: Process, module: "Any") -> None:
    def opened(_: int, name: str, flags: int, *__: object, **___: object) -> None:
        if flags & os.O_EXCL:
            process.agent.send("made", "/dev/shm" + name)

    def unlinked(_: None, name: str) -> None:
        process.agent.send("removes", "/dev/shm" + name)

    after(module._posixshmem, "shm_open", opened)
    after(module._posixshmem, "shm_unlink", unlinked)


def _jax_groups(process: Process, module: "Any") -> None:
    after(module.State, "initialize", lambda *_, **__: process.joined())


def _tensorflow_groups(process: Process, module: "Any") -> None:
    after(module.Context, "enable_collective_ops", lambda *_, **__: process.joined())


def _keras_steps(process: Process, module: "Any") -> None:
    after(module.CallbackList, "on_train_batch_end", lambda *_, **__: process.stepped())


_PATCHES = {
    "torch.distributed.distributed_c10d": _torch_groups,
    "torch.optim.optimizer": _torch_steps,
    "torch.utils.file_baton": _torch_build_lock,
    "torch.distributed.elastic.multiprocessing.api": _torchrun_grace,
    "multiprocessing.shared_memory": _shared_memory,
    "jax._src.distributed": _jax_groups,
    "tensorflow.python.eager.context": _tensorflow_groups,
    "keras.src.callbacks.callback_list": _keras_steps,
}


def watch(process: Process) -> None:
    def bound(patch: "Patch") -> "Callable[[Any], None]":
        return lambda module: patch(process, module)

    sys.meta_path.insert(0, AfterImport({name: bound(patch) for name, patch in _PATCHES.items()}))

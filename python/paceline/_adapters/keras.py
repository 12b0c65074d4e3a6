"""Keras's steps, and the groups of TensorFlow below it."""

from .._hook.patching import Patches
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def groups(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module.Context, "enable_collective_ops", lambda *_, **__: process.joined())


def steps(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module.CallbackList, "on_train_batch_end", lambda *_, **__: process.stepped())


PATCHES = {"tensorflow.python.eager.context": groups, "keras.src.callbacks.callback_list": steps}

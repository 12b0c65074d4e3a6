"""JAX's process groups."""

from .._hook.patching import Patches
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def groups(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module.State, "initialize", lambda *_, **__: process.joined())


PATCHES = {"jax._src.distributed": groups}

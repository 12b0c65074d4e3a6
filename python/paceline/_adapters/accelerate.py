"""Accelerate's `save_state`. It has no marker, and some scripts call it on one rank alone."""

import os

from .._hook import facts
from .._hook.folder_saves import begin_folder, write_folder
from .._hook.patching import Patches, argument
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def accelerator(patches: Patches, process: Process, module: "Any") -> None:
    def save(
        original: "Callable[..., object]", it: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        saves, folder = process.saving(), argument(rest, options, 0, "output_dir")
        if saves is None:
            return original(it, *rest, **options)
        if it.project_configuration.automatic_checkpoint_naming:
            folder = os.path.join(it.project_dir, "checkpoints", f"checkpoint_{it.save_iteration}")
        facts.saved(process.agent, folder)
        call = begin_folder(saves, folder)
        return write_folder(saves, call, lambda: original(it, *rest, **options))

    patches.around(module.Accelerator, "save_state", save)


PATCHES = {"accelerate.accelerator": accelerator}

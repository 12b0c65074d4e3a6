"""torch_xla's own launcher."""

import os

from .._hook.patching import Patches
from .._hook.process import Process
from .._hook.protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def launcher(patches: Patches, process: Process, module: "Any") -> None:
    def launching(*_: object, **__: object) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE") == "1":
            text = "torch_xla.launch uses one device only, as it finds torchrun's variables"
            process.agent.send(News.WARNS, f"{text}; --framework xla lets it use all")

    if hasattr(module, "launch"):
        patches.before(module, "launch", launching)


PATCHES = {"torch_xla": launcher}

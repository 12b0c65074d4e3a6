"""DistDGL's loaders and samplers."""

from .._hook.patching import Patches
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def loaders(patches: Patches, process: Process, module: "Any") -> None:
    loader = module.DistDataLoader
    patches.set(loader, "__next__", process.steps.timing_loads(loader.__next__))


def samplers(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module, "_init_rpc", lambda *_, **__: process.offer_workers_stack())


PATCHES = {"dgl.distributed.dist_dataloader": loaders, "dgl.distributed.dist_context": samplers}

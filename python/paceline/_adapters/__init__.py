"""What the hook does in each library, once the program imports it.

An adapter reports facts to the process, and decides nothing. Where a module of the library is not
as expected, its patches are left out, and the agent says so once.
"""

import os
import sys

from .._hook.patching import AfterImport, Patches
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Mapping, Optional

    Patch = Callable[[Patches, Process, Any], None]


def _adapter(library: str) -> "Mapping[str, Patch]":
    """Its patches, by module. It is imported only now, as most programs need none."""
    adapter: Any
    if library == "torch":
        from . import torch as adapter
    elif library == "torch.distributed.checkpoint":
        from . import dcp as adapter
    elif library == "safetensors":
        from . import safetensors as adapter
    elif library == "accelerate":
        from . import accelerate as adapter
    elif library == "transformers":
        from . import trainer as adapter
    elif library in ("lightning", "lightning_fabric", "pytorch_lightning"):
        from . import lightning as adapter
    elif library == "deepspeed":
        from . import deepspeed as adapter
    elif library == "dgl":
        from . import dgl as adapter
    elif library in ("jax", "orbax"):
        from . import jax as adapter
    elif library in ("keras", "tf_keras", "tensorflow"):
        from . import keras as adapter
    elif library == "torch_xla":
        from . import xla as adapter
    elif library in ("wandb", "mlflow") and "PACELINE_HOOK_RESUME" in os.environ:
        from . import curves as adapter
    elif library in ("pdb", "multiprocessing.shared_memory", "concurrent.futures.process"):
        from . import standard as adapter
    else:
        return {}
    return dict(adapter.PATCHES)


def apply(patch: "Patch", process: Process, module: "Any") -> None:
    patches = Patches(lambda error: process.agent.give_up(f"watch {module.__name__}", error))
    try:
        patch(patches, process, module)
    except Exception as error:
        patches.take_back()
        patches.on_error(error)


def watch(process: Process) -> None:
    known: Dict[str, Patch] = {}

    def callback_for(name: str) -> "Optional[Callable[[Any], None]]":
        try:
            known.update(_adapter(name))
        except Exception as error:
            process.agent.give_up(f"watch {name}", error)
        return (lambda module: apply(known[name], process, module)) if name in known else None

    if "PACELINE_HOOK_SLURM" in os.environ:
        from .._hook.deferred_sigterm import merge_repeats

        merge_repeats()
    vars(sys)["paceline_should_save"] = lambda: process.requests.ask()
    sys.meta_path.insert(0, AfterImport(callback_for))

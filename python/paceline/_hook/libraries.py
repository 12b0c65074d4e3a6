"""What the hook does in each library, once the program imports it.

Where a library is not as expected, that one part of the hook is left out, and the agent says so.
"""

import os
import sys

from .listings import hide_home
from .patching import AfterImport, StandIn, after, around
from .process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def shared_memory(process: Process, module: "Any") -> None:
    def opened(_: int, name: str, flags: int, *__: object, **___: object) -> None:
        if flags & os.O_EXCL:
            process.agent.send("made", "/dev/shm" + name)

    def unlinked(_: None, name: str) -> None:
        process.agent.send("removes", "/dev/shm" + name)

    after(module._posixshmem, "shm_open", opened)
    after(module._posixshmem, "shm_unlink", unlinked)


def debugger(_: Process, module: "Any") -> None:
    """Ranks that stop at one breakpoint read one terminal, so they take turns at its prompt."""

    def in_turn(interact: "Callable[..., object]", *arguments: object) -> object:
        if not os.isatty(0):
            return interact(*arguments)
        import fcntl

        with ExitStack() as turn:
            with suppress(OSError):
                terminal = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NOCTTY)
                turn.callback(os.close, terminal)
                fcntl.flock(terminal, fcntl.LOCK_EX)
            return interact(*arguments)

    from contextlib import ExitStack, suppress

    around(module.Pdb, "interaction", in_turn)


def jax_groups(process: Process, module: "Any") -> None:
    after(module.State, "initialize", lambda *_, **__: process.joined())


def tensorflow_groups(process: Process, module: "Any") -> None:
    after(module.Context, "enable_collective_ops", lambda *_, **__: process.joined())


def keras_steps(process: Process, module: "Any") -> None:
    after(module.CallbackList, "on_train_batch_end", lambda *_, **__: process.stepped())


def dgl_loaders(process: Process, module: "Any") -> None:
    process.steps.time_loading(module.DistDataLoader)


def dgl_samplers(process: Process, module: "Any") -> None:
    after(module, "_init_rpc", lambda *_, **__: process.offer_workers_stack())


# Each library's module, with our modules and functions for it.
_PATCHES = {
    "torch.distributed.distributed_c10d": "pytorch.groups",
    "torch.optim.optimizer": "pytorch.optimizers",
    "torch.serialization": "pytorch.loading writers.torch_save",
    "torch.distributed.checkpoint.state_dict_saver": "writers.dcp",
    "torch.distributed.checkpoint.state_dict_loader": "pytorch.dcp_loading",
    "torch.distributed.checkpoint.state_dict": "pytorch.dcp_states",
    "torch.nn.modules.module": "pytorch.weights",
    "torch.nn.parallel.distributed": "pytorch.ddp",
    "torch.utils.data.dataloader": "pytorch.loaders",
    "torch.utils.data._utils.signal_handling": "pytorch.loader_workers",
    "torch._dynamo.skipfiles": "pytorch.compiler",
    "torch._dynamo.trace_rules": "pytorch.compiler",
    "torch.utils.file_baton": "pytorch.build_lock",
    "torch.distributed.elastic.multiprocessing.api": "pytorch.torchrun_grace",
    "transformers.trainer_callback": "huggingface.trainer",
    "transformers.trainer": "writers.trainer resume_trainer.trainer",
    "deepspeed.runtime.engine": "deepspeed.engine writers.deepspeed",
    "deepspeed.launcher.runner": "deepspeed.launcher",
    "lightning.fabric.utilities.cloud_io": "writers.lightning",
    "lightning_fabric.utilities.cloud_io": "writers.lightning",
    "dgl.distributed.dist_dataloader": "libraries.dgl_loaders",
    "dgl.distributed.dist_context": "libraries.dgl_samplers",
    "pdb": "libraries.debugger",
    "multiprocessing.shared_memory": "libraries.shared_memory",
    "jax._src.distributed": "libraries.jax_groups",
    "tensorflow.python.eager.context": "libraries.tensorflow_groups",
    "keras.src.callbacks.callback_list": "libraries.keras_steps",
    "lightning.pytorch.trainer.trainer": "resume_lightning.trainer",
    "pytorch_lightning.trainer.trainer": "resume_lightning.trainer",
    **{
        f"{package}.{module}": f"lightning.{function}"
        for package in ["lightning.pytorch", "pytorch_lightning"]
        for module, function in [
            ("loops.training_epoch_loop", "training"),
            ("loops.evaluation_loop", "evaluation"),
            ("loops.prediction_loop", "prediction"),
            ("trainer.connectors.logger_connector.logger_connector", "logging"),
            ("trainer.connectors.signal_connector", "requeueing"),
        ]
    },
}


def watch(process: Process) -> None:
    def patcher(patch: str) -> "Callable[[Any], None]":
        def apply(module: "Any") -> None:
            for ours, function in (it.split(".") for it in patch.split()):
                try:
                    getattr(__import__(ours, globals(), level=1), function)(process, module)
                except Exception as error:
                    process.agent.give_up(f"watch {module.__name__}", error)

        return apply

    hide_home()
    if "PACELINE_HOOK_SLURM" in os.environ:
        from .shield import merge_repeats

        merge_repeats()
    vars(sys)["paceline_should_save"] = lambda: process.calls.ask()
    StandIn(os, "rename", process.rename)
    StandIn(os, "replace", process.rename)
    sys.meta_path.insert(0, AfterImport({name: patcher(patch) for name, patch in _PATCHES.items()}))

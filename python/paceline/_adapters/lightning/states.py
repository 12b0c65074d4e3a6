"""Where Lightning keeps its state: for a survivor's save, and to undo a hook's second call."""

import os

from ..._hook.replicas import Replica
from ..._state.tensors import Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List


def _small_states(trainer: "Any") -> "List[Any]":
    schedulers = [it.scheduler for it in trainer.lr_scheduler_configs]
    return [*schedulers, *trainer.callbacks, *filter(None, [trainer.datamodule])]


def _is_whole(trainer: "Any") -> bool:
    kinds = {it.__name__ for it in type(trainer.strategy).__mro__}
    return (
        bool(kinds & {"DDPStrategy", "SingleDeviceStrategy"}) and "DeepSpeedStrategy" not in kinds
    )


def replica_of(trainer: "Any") -> Replica:
    if not _is_whole(trainer):
        return Replica([], [], [], "the state may be sharded")
    others = [trainer.fit_loop, trainer.precision_plugin, *_small_states(trainer)]
    return Replica([trainer.lightning_module], trainer.optimizers, others)


def best_paths(trainer: "Any") -> "List[str]":
    keepers = [it for it in trainer.checkpoint_callbacks if getattr(it, "monitor", None)]
    return [it.best_model_path for it in keepers if it.best_model_path]


def write(trainer: "Any", checkpoint: "Dict[str, Any]", path: str) -> None:
    writer = trainer.strategy.checkpoint_io
    # An asynchronous writer would leave it to a thread that is about to be killed.
    while getattr(writer, "checkpoint_io", None) is not None:
        writer = writer.checkpoint_io
    os.makedirs(os.path.dirname(path), exist_ok=True)
    writer.save_checkpoint(checkpoint, path)


def keep(trainer: "Any") -> "Callable[[], None]":
    """Gives a function that brings back what a checkpoint would have of this moment."""
    module = trainer.lightning_module
    groups = [(it, dict(it)) for own in trainer.optimizers for it in own.param_groups]
    # Restoring an unchanged callback may have it do again what it does after a resume.
    states = [(it, Frozen(it.state_dict())) for it in _small_states(trainer)]
    # On the CPU, as the device may have no room. Shards are left alone.
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    copies = {
        name: it.detach().to("cpu", copy=True) for name, it in tensors.items() if _is_whole(trainer)
    }

    saved = set(module.state_dict()) if copies else set()

    def restore() -> None:
        for group, values in groups:
            group.update(values)
        for owner, state in states:
            if Frozen(owner.state_dict()).data != state.data:
                owner.load_state_dict(state.thaw())
        # A hook may have given a buffer's name to a new tensor.
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if name in copies and name in saved and tensor.shape == copies[name].shape:
                tensor.data.copy_(copies[name])

    return restore

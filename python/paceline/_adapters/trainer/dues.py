"""What a step still has due after its update: an evaluation, a save, or the end of an epoch.

A survivor's save from then lacks those. Its resume has Trainer make that step again, and undoes the
update. Trainer's own loop then makes them up, and its callbacks have seen a step as usual.
"""

import copy

from ..._state.tensors import Fingerprints, Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Tuple

_FLAGS = ("should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


def has_any(trainer: "Any") -> bool:
    control = trainer.control
    return any(getattr(control, it) for it in _FLAGS) or float(trainer.state.epoch).is_integer()


def callback_states(trainer: "Any") -> "List[Tuple[Any, Any]]":
    """Of those that Trainer saves."""
    saved = getattr(trainer.state, "stateful_callbacks", ())
    callbacks = (it for it in trainer.callback_handler.callbacks if type(it).__name__ in saved)
    return [(it, copy.deepcopy(it.state())) for it in callbacks]


class Repeat:
    """The step of a checkpoint, made once more."""

    def __init__(self, trainer: "Any", checkpoint: str) -> None:
        self.trainer, self.checkpoint = trainer, checkpoint
        self.tokens, self.callbacks = trainer.state.num_input_tokens_seen, callback_states(trainer)
        trainer.state.global_step -= 1

    def end(self, call_back: "Callable[[], object]") -> object:
        """The callbacks of the step's end see the checkpoint's state, which has their changes."""
        trainer = self.trainer
        trainer.state.num_input_tokens_seen, trainer.current_flos = self.tokens, 0
        self._load()
        before, control = self._signs(), call_back()
        if self._signs() != before:
            self._load()
        for callback, state in self.callbacks:
            vars(callback).update(state.get("attributes", {}))
        trainer._load_rng_state(self.checkpoint)
        return control

    def _load(self) -> None:
        for name in ["_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"]:
            if hasattr(self.trainer, name):
                getattr(self.trainer, name)(self.checkpoint)

    def _signs(self) -> object:
        model, groups = self.trainer.model, self.trainer.optimizer.param_groups
        small = [[{**it, "params": None} for it in groups], self.trainer.lr_scheduler.state_dict()]
        return Fingerprints([*model.parameters(), *model.buffers()]).take(), Frozen(small).data

"""What a step still has due after its update: an evaluation, a save, or the end of an epoch.

A survivor's save from then lacks those. Its resume has Trainer pass through that step again with no
training, so that Trainer's own loop makes them up, and stops early if it would have.
"""

import os
from contextlib import ExitStack, suppress

import torch

from ..._hook.patching import with_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List, Optional

# Beside the checkpoints, since the script's own save of that step may be under way.
FOLDER = "paceline-due"
# Not the log, as the losses that it would average are gone.
_FLAGS = ("should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


def of(trainer: "Any") -> "Optional[List[str]]":
    """The flags that are set, or `None` if the next step follows at once."""
    flags = [it for it in _FLAGS if getattr(trainer.control, it)]
    return flags if flags or float(trainer.state.epoch).is_integer() else None


def remove_if_empty(parent: str) -> None:
    with suppress(OSError):
        os.rmdir(os.path.join(parent, FOLDER))


class EmptyStep(ExitStack):
    """Until it is closed, Trainer trains nothing and calls no callback."""

    def __init__(self, trainer: "Any", checkpoint: str, flags: "List[str]") -> None:
        super().__init__()
        state, zero = trainer.state, torch.tensor(0.0, device=trainer.args.device)
        self.callback(trainer._load_rng_state, checkpoint)
        self.callback(setattr, trainer, "current_flos", 0)
        for owner, name, value in [
            (trainer, "training_step", lambda *_, **__: zero),
            (trainer.accelerator, "clip_grad_norm_", lambda *_, **__: zero),
            (trainer.optimizer, "step", lambda *_, **__: None),
            (trainer.lr_scheduler, "step", lambda *_, **__: None),
            (trainer.callback_handler, "call_event", lambda *_, **__: trainer.control),
            (state, "num_input_tokens_seen", state.num_input_tokens_seen),
        ]:
            self.enter_context(with_value(owner, name, value))
        for it in flags:
            self.callback(setattr, trainer.control, it, True)
        state.global_step -= 1

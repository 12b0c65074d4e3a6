"""Hugging Face's Trainer. It gets no callback of ours, as it saves and prints its callbacks."""

import math

from .patching import after
from .process import Process
from .steps import TRAINER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict


def trainer(process: Process, module: "Any") -> None:
    steps, handler = process.steps, module.CallbackHandler

    def stepped(_: object, *arguments: "Any", **options: "Any") -> None:
        state = options.get("state") or arguments[2]
        process.stepped()
        steps.set_total(state.max_steps)
        steps.stepped(state.global_step)

    def began(_: object, *arguments: "Any", **options: "Any") -> None:
        state, saves = options.get("state") or arguments[2], process.saves()
        steps.hand_to(TRAINER)
        steps.resumes(state.global_step)
        if saves is not None:
            saves.follow_best([state], "best_model_checkpoint")

    def logged(_: object, *arguments: "Any", **options: "Any") -> None:
        logs: Dict[str, Any] = options.get("logs") or arguments[4]
        steps.check_losses(logs)
        # By default Trainer leaves such losses out of its mean, so that it logs 0.
        if logs.get("loss") == 0 and math.isnan(logs.get("grad_norm", 0)):
            steps.bad_loss()

    after(handler, "on_step_end", stepped)
    after(handler, "on_train_begin", began)
    after(handler, "on_train_end", lambda *_, **__: steps.hand_back())
    after(handler, "on_prediction_step", steps.evaluated)
    after(handler, "on_log", logged)

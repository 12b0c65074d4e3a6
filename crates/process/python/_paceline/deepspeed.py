"""DeepSpeed's engine. Under ZeRO its optimizer steps once for each group of parameters."""

from .imports import after
from .process import Process
from .steps import ENGINE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def engine(process: Process, module: "Any") -> None:
    steps, latest = process.steps, -1

    def stepped(_: None, engine: "Any", *__: object, **___: object) -> None:
        nonlocal latest
        # Several engines may make one step.
        if steps.counter <= ENGINE and engine.global_steps != latest:
            latest = engine.global_steps
            steps.counter = ENGINE
            process.stepped()
            steps.resumes(latest - 1)
            steps.stepped(latest)

    after(module.DeepSpeedEngine, "_take_model_step", stepped)
    after(module.DeepSpeedEngine, "_configure_optimizer", lambda *_, **__: steps.hand_to(ENGINE))

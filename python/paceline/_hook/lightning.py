"""Lightning, under both of its names. It gets no callback of ours, as it saves its callbacks."""

import math
import os
import signal

from .patching import after, before
from .process import Process
from .steps import TRAINER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The total and the losses take some microseconds to look at.
_STEPS_BETWEEN_LOOKS = 16


def training(process: Process, module: "Any") -> None:
    steps, latest = process.steps, 0

    def began(loop: "Any", *_: object, **__: object) -> None:
        nonlocal latest
        steps.hand_to(TRAINER)
        steps.resumes(loop.global_step)
        latest, saves = loop._batches_that_stepped, process.saves()
        if saves is not None:
            saves.follow_best(loop.trainer.checkpoint_callbacks, "best_model_path")

    def advanced(_: None, loop: "Any", *__: object, **___: object) -> None:
        nonlocal latest
        # Its loggers' step. `global_step` counts each of several optimizers.
        if loop._batches_that_stepped != latest:
            latest = loop._batches_that_stepped
            process.stepped()
            steps.stepped(latest)
            if steps.made % _STEPS_BETWEEN_LOOKS == 1:
                look(loop)

    def look(loop: "Any") -> None:
        trainer = loop.trainer
        total = trainer.estimated_stepping_batches
        if trainer.max_steps > 0 and latest:
            total = min(
                total, math.ceil(trainer.max_steps / max(1, round(loop.global_step / latest)))
            )
        steps.set_total(total)
        connector = trainer._logger_connector
        steps.check_losses(connector._progress_bar_metrics)
        # To read a tensor on a GPU would be a CUDA call.
        metrics = connector._callback_metrics.items()
        steps.check_losses(
            {name: float(it) for name, it in metrics if "loss" in name and it.device.type == "cpu"}
        )

    def ended(loop: "Any") -> None:
        steps.hand_back()
        # Asking for the total would set up a loader that was never used.
        if steps.made:
            look(loop)

    after(module._TrainingEpochLoop, "on_advance_end", advanced)
    before(module._TrainingEpochLoop, "on_run_start", began)
    before(module._TrainingEpochLoop, "teardown", ended)


def evaluation(process: Process, module: "Any") -> None:
    after(module._EvaluationLoop, "_evaluation_step", process.steps.evaluated)


def prediction(process: Process, module: "Any") -> None:
    after(module._PredictionLoop, "_predict_step", process.steps.evaluated)


def logging(process: Process, module: "Any") -> None:
    after(
        module, "convert_tensors_to_scalars", lambda logged, _: process.steps.check_losses(logged)
    )


def requeueing(_: Process, module: "Any") -> None:
    """Under Slurm it saves and requeues on SIGUSR1, but not once it has seen our variables."""

    def registered(_: None, connector: "Any") -> None:
        chooser = connector.trainer._accelerator_connector
        was_chosen = chooser._cluster_environment_flag is not None
        if not (was_chosen or connector._has_already_handler(signal.SIGUSR1)):
            connector._register_signal(signal.SIGUSR1, connector._slurm_sigusr_handler_fn)

    if "PACELINE_HOOK_SLURM" in os.environ and module.SLURMEnvironment.detect():
        after(module._SignalConnector, "register_signal_handlers", registered)

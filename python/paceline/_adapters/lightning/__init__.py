"""Lightning, under both of its names. It gets no callback of ours, as it saves its callbacks."""

import math
import os
import signal

from ..._hook import facts
from ..._hook.file_saves import write_file, writer
from ..._hook.patching import Patches, argument
from ..._hook.process import Process
from ..._hook.steps import TRAINER
from .. import weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# The total and the losses take some microseconds to look at.
_STEPS_BETWEEN_LOOKS = 16


def training(patches: Patches, process: Process, module: "Any") -> None:
    steps, latest = process.steps, 0

    def began(loop: "Any", *_: object, **__: object) -> None:
        nonlocal latest
        steps.hand_to(TRAINER)
        process.resumes(loop.global_step, is_declared=True)
        latest, saves = loop._batches_that_stepped, process.saves()
        if latest and not steps.made:
            weights.check(process, loop.trainer.lightning_module.parameters(), latest)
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

    def ended(loop: "Any", *_: object, **__: object) -> None:
        steps.hand_back()
        # Asking for the total would set up a loader that was never used.
        if steps.made:
            look(loop)

    patches.after(module._TrainingEpochLoop, "on_advance_end", advanced)
    patches.before(module._TrainingEpochLoop, "on_run_start", began)
    patches.before(module._TrainingEpochLoop, "teardown", ended)


def evaluation(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module._EvaluationLoop, "_evaluation_step", process.steps.evaluated)


def prediction(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module._PredictionLoop, "_predict_step", process.steps.evaluated)


def logging(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(
        module,
        "convert_tensors_to_scalars",
        lambda logged, *_, **__: process.steps.check_losses(logged),
    )


def requeueing(patches: Patches, _: Process, module: "Any") -> None:
    """Under Slurm it saves and requeues on SIGUSR1, but not once it has seen our variables."""

    def registered(_: None, connector: "Any", *__: object, **___: object) -> None:
        chooser = connector.trainer._accelerator_connector
        was_chosen = chooser._cluster_environment_flag is not None
        if not (was_chosen or connector._has_already_handler(signal.SIGUSR1)):
            connector._register_signal(signal.SIGUSR1, connector._slurm_sigusr_handler_fn)

    if "PACELINE_HOOK_SLURM" in os.environ and module.SLURMEnvironment.detect():
        patches.after(module._SignalConnector, "register_signal_handlers", registered)


def saving(patches: Patches, process: Process, module: "Any") -> None:
    """Each of its files is a whole checkpoint."""

    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        saves, write = process.saving(), writer(original, arguments, options, 1, "filepath")
        path = argument(arguments, options, 1, "filepath")
        return (
            write_file(saves, path, write, follows_links=False, is_whole=True)
            if saves
            else write(None)
        )

    patches.around(module, "_atomic_save", save)


def trainer(patches: Patches, process: Process, module: "Any") -> None:
    def saves(trainer: "Any", *rest: object, **options: object) -> None:
        if process.steps.made:
            weights.check(process, trainer.lightning_module.parameters(), process.steps.number)
            facts.saved(process.agent, argument(rest, options, 0, "filepath"))

    patches.before(module.Trainer, "save_checkpoint", saves)
    if "PACELINE_HOOK_RESUME" in os.environ:
        from . import resume

        resume.patch(patches, process, module)


PATCHES = {
    "lightning.fabric.utilities.cloud_io": saving,
    "lightning_fabric.utilities.cloud_io": saving,
    **{
        f"{package}.{module}": patch
        for package in ["lightning.pytorch", "pytorch_lightning"]
        for module, patch in [
            ("trainer.trainer", trainer),
            ("loops.training_epoch_loop", training),
            ("loops.evaluation_loop", evaluation),
            ("loops.prediction_loop", prediction),
            ("trainer.connectors.logger_connector.logger_connector", logging),
            ("trainer.connectors.signal_connector", requeueing),
        ]
    },
}

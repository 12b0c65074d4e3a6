"""Hugging Face's Trainer. It gets no callback of ours, as it saves and prints its callbacks."""

import math
import os

from ..._hook import facts
from ..._hook.folder_saves import begin_folder, end_folder, write_folder
from ..._hook.patching import Patches, argument
from ..._hook.process import Process
from ..._hook.saves import real_path
from ..._hook.steps import TRAINER
from .. import weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict


def callbacks(patches: Patches, process: Process, module: "Any") -> None:
    steps, handler = process.steps, module.CallbackHandler

    def stepped(_: object, *arguments: "Any", **options: "Any") -> None:
        state = argument(arguments, options, 2, "state")
        process.stepped()
        steps.set_total(state.max_steps)
        steps.stepped(state.global_step)

    def began(_: object, *arguments: "Any", **options: "Any") -> None:
        state, saves = argument(arguments, options, 2, "state"), process.saves()
        steps.hand_to(TRAINER)
        process.resumes(state.global_step, is_declared=True)
        if state.global_step:
            weights.check(process, arguments[0].model.parameters(), state.global_step)
        if saves is not None:
            saves.follow_best([state], "best_model_checkpoint")

    def logged(_: object, *arguments: "Any", **options: "Any") -> None:
        logs: Dict[str, Any] = argument(arguments, options, 4, "logs")
        steps.check_losses(logs)
        # By default Trainer leaves such losses out of its mean, so that it logs 0.
        if logs.get("loss") == 0 and math.isnan(logs.get("grad_norm", 0)):
            steps.bad_loss()

    def wrote_state(_: object, *arguments: "Any", **options: "Any") -> None:
        """That is a checkpoint's last file. The older checkpoints are rotated next."""
        saves, path = process.saves(), real_path(argument(arguments, options, 1, "json_path"))
        for call in list(saves.folders) if saves and path else []:
            if saves and call.path == os.path.dirname(str(path)):
                end_folder(saves, call, has_raised=False)

    patches.after(module.TrainerState, "save_to_json", wrote_state)
    patches.after(handler, "on_step_end", stepped)
    patches.after(handler, "on_train_begin", began)
    patches.after(handler, "on_train_end", lambda *_, **__: steps.hand_back())
    patches.after(handler, "on_prediction_step", steps.evaluated)
    patches.after(handler, "on_log", logged)


def trainer(patches: Patches, process: Process, module: "Any") -> None:
    def save(
        original: "Callable[..., object]", trainer: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        weights.check(process, trainer.model.parameters(), trainer.state.global_step)
        saves = process.saving()
        if saves is None:
            return original(trainer, *rest, **options)
        ranks = 1 if saves.is_alone else trainer.args.world_size
        run = trainer._get_output_dir(trial=argument(rest, options, 1, "trial"))
        folder = os.path.join(run, f"checkpoint-{trainer.state.global_step}")
        facts.saved(process.agent, folder)
        # A checkpoint counts as complete only with every rank's random state.
        each = "" if trainer.args.save_only_model or ranks == 1 else "rng_state_#.pth"
        call = begin_folder(saves, folder, ranks=ranks, last="trainer_state.json", each=each)
        return write_folder(saves, call, lambda: original(trainer, *rest, **options))

    patches.around(module.Trainer, "_save_checkpoint", save)
    if "PACELINE_HOOK_RESUME" in os.environ:
        from . import resume

        resume.patch(patches, process, module)


def utilities(patches: Patches, _: Process, module: "Any") -> None:
    def last(original: "Callable[..., object]", *arguments: "Any", **options: "Any") -> object:
        """Many scripts refuse an output folder that has files and no checkpoint."""
        from . import folders

        found = original(*arguments, **options)
        return folders.last_aside(os.fspath(argument(arguments, options, 0, "folder"))) or found

    if "PACELINE_HOOK_RESUME" in os.environ:
        patches.around(module, "get_last_checkpoint", last)


PATCHES = {
    "transformers.trainer_callback": callbacks,
    "transformers.trainer_utils": utilities,
    "transformers.trainer": trainer,
}

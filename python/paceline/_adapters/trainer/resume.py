"""--auto-resume for Hugging Face's Trainer, and for what builds on it."""

import json
import os
import sys
from contextlib import ExitStack, nullcontext
from functools import partial

from ..._hook import peers
from ..._hook.patching import Patches, argument, until_closed, with_argument, with_value
from ..._hook.process import Process
from ..._hook.resuming import EXTRA, SCRIPTS, Training, state_bytes
from ..._hook.save_requests import ROUTINE
from ..._hook.survivor import Survivor
from . import alone, dues, folders, setup
from .streams import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Optional, Set

    from ..._state import Parts

# Beyond any number of epochs.
_FAR = 1 << 200


class _Run:
    """One call of `train`."""

    def __init__(self, process: Process, trainer: "Any") -> None:
        self.trainer, self.args, self.requests = trainer, trainer.args, process.requests
        plan = f"{type(trainer.model).__name__} {self.args.max_steps} {self.args.num_train_epochs}"
        self.training = Training(
            process, os.fspath(self.args.output_dir), plan, self.args.world_size
        )
        self.is_epoch_over = self.is_finished = False
        # The checkpoint's, while Trainer works out its place in the data from another.
        self.true_step: Optional[int] = None
        self.resumed: object = None
        self.model_saved_at: Optional[str] = None
        # Those at which a save of ours would overwrite another checkpoint.
        self.taken: Set[int] = set()
        self.stream = Stream(trainer)
        self.survivor: Optional[Survivor] = None
        # At the last step's end, and once its dues were done.
        self.resting: Optional[alone.RestingState] = None
        self.settled: Optional[alone.RestingState] = None
        self.lone: Optional[alone.Lone] = None
        # Whether the checkpoint's step is to be made again, and that while it is under way.
        self.must_repeat = False
        self.repeat: Optional[dues.Repeat] = None
        # The step of a save by all ranks, until the survivors' before it are removed.
        self.joint_step: Optional[int] = None
        self.has_found = self.has_begun = False

    def choose(self, named: object) -> object:
        # `True` means the last, and the script would fail if there were none yet.
        path = os.fspath(named) if isinstance(named, (str, os.PathLike)) else None
        training = self.training
        if named is True:
            path = folders.newest(training.folder)
        training.note_settings(setup.settings_of(self.trainer))
        found = training.choose(path, folders.find, [])
        if found is not None:
            training.check_settings(found, *setup.overshoot(found, self.args))
        setup.keep_batch(self.patches, training, self.trainer, found)
        self.has_found = found is not None
        # While this machine was away, the script may have saved under such a name.
        training.note_extras([it for it in training.extras if folders.kind_of(it) in (EXTRA, None)])
        if found is not None:
            was_finished = found.mark.get("is_finished") and found.mark["plan"] == training.plan
            self.must_repeat = "dues" in found.mark and not self.args.ignore_data_skip
            self.is_finished = not self.must_repeat and bool(
                was_finished or 0 < self.args.max_steps <= int(found.path.rpartition("-")[2])
            )
            # Otherwise a job that is often preempted would never stop early.
            stoppers = alone.early_stoppers(self.trainer)
            for stopper, wait in zip(stoppers, found.mark.get("waits", [])):
                stopper.early_stopping_patience_counter = wait
        taken = peers.rank_0s(
            f"taken/{training.number}", json.dumps(folders.steps_in(training.folder))
        )
        self.taken, self.resumed = set(json.loads(taken)), found.path if found else path
        if self.resumed and not self.args.ignore_data_skip and self.stream.load(str(self.resumed)):
            self.patches.enter_context(with_value(self.args, "ignore_data_skip", True))
        return self.resumed

    def watch(self, patches: ExitStack) -> None:
        self.patches = patches
        trainer, handler = self.trainer, self.trainer.callback_handler

        def replace(owner: object, name: str, callback: "Callable[..., object]") -> None:
            """A callback may train another Trainer meanwhile."""

            def if_ours(
                original: "Callable[..., object]", *rest: object, **options: object
            ) -> object:
                return (
                    callback(original, *rest, **options)
                    if rest[0] is owner
                    else original(*rest, **options)
                )

            until_closed(patches, type(owner), name, if_ours)

        replace(trainer, "_maybe_log_save_evaluate", self.after_step_or_epoch)
        replace(trainer, "_save_checkpoint", self.save_checkpoint)
        replace(handler, "on_train_begin", self.on_train_begin)
        replace(handler, "on_epoch_begin", self.on_epoch_begin)
        replace(handler, "on_step_end", self.on_step_end)
        replace(handler, "on_epoch_end", self.on_epoch_end)
        until_closed(patches, type(trainer.state), "save_to_json", self.save_state)
        until_closed(patches, type(trainer.state), "load_from_json", self.load_state)

    def load_state(
        self, original: "Callable[..., Any]", *arguments: object, **options: object
    ) -> object:
        """Trainer makes at least one step after a resume, unless it has no epoch left."""
        state = original(*arguments, **options)
        if self.has_found and not self.args.auto_find_batch_size:
            # An older Trainer would take it from there, though the accumulation is another.
            state.train_batch_size = self.args.train_batch_size
        if self.is_finished:
            self.true_step, state.global_step = state.global_step, _FAR
            self.patches.enter_context(with_value(self.args, "ignore_data_skip", True))
        elif self.must_repeat and not self.has_begun:
            self.true_step, state.global_step = state.global_step, state.global_step - 1
        return state

    def on_train_begin(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        trainer = self.trainer
        self.has_begun = True
        if self.true_step is not None:
            trainer.state.global_step, self.true_step = self.true_step, None
        if self.is_finished:
            for name in {"_initial_global_step", "_globalstep_last_logged"} & {*vars(trainer)}:
                setattr(trainer, name, trainer.state.global_step)
            self.is_finished = False
            trainer._load_rng_state(self.resumed)
        self.training.saved_step = None if self.must_repeat else trainer.state.global_step
        self.requests.listen(self.training.folder, state_bytes(trainer.model))
        result = original(*arguments, **options)
        self.stream.watch(self.patches)
        self.survivor = self.training.cover(
            self.patches, lambda: alone.replica_of(trainer), self.save_alone, self.stream.parts
        )
        if not self.must_repeat:
            self.rest()
        return result

    def rest(self, has_dues: bool = False) -> None:
        if self.survivor is not None and self.survivor.is_on and not self.survivor.is_resting:
            with self.survivor.turn:
                self.resting = alone.RestingState(self.trainer, has_dues)
                self.survivor.rest(self.trainer.state.global_step, has_dues=has_dues)

    def settle(self) -> None:
        if self.survivor is not None and self.survivor.has_dues:
            with self.survivor.turn:
                self.settled = alone.RestingState(self.trainer, has_dues=False)
                self.survivor.settle()

    def remove_aside(self) -> None:
        """Call it once all ranks have gone on from their last save."""
        step, self.joint_step = self.joint_step, None
        # After a bad loss, a survivor's save may be the last with finite weights.
        is_finite = self.training.process.steps.are_weights_finite
        if step is not None and is_finite and self.args.local_process_index == 0:
            folders.remove_aside(self.training.folder, step)
            self.training.note_extras([*filter(os.path.exists, self.training.extras)])

    def on_epoch_begin(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        control = original(*arguments, **options)
        self.stream.is_epoch_beginning = True
        if self.must_repeat:
            self.repeat, self.must_repeat = dues.Repeat(self.trainer, str(self.resumed)), False
        return control

    def on_step_end(
        self, original: "Callable[..., Any]", *arguments: object, **options: object
    ) -> object:
        if self.survivor is not None:
            # A scaler may have skipped the optimizer.
            self.survivor.leave_rest()
        call_back, repeat = partial(original, *arguments, **options), self.repeat
        control, self.repeat = repeat.end(call_back) if repeat else call_back(), None
        self.remove_aside()
        has_dues = dues.has_any(self.trainer)
        # To make a step again, Trainer must find its place in the data by itself.
        if not has_dues or (self.stream.loader is None and not self.args.ignore_data_skip):
            self.rest(has_dues)
        return control

    def on_epoch_end(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        self.is_epoch_over = True
        survivor = self.survivor
        if survivor is not None and (survivor.unsettled or not survivor.has_dues):
            survivor.leave_rest()
        return original(*arguments, **options)

    def after_step_or_epoch(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        result = original(*arguments, **options)
        state, training, is_last = (
            self.trainer.state,
            self.training,
            self.trainer.control.should_training_stop,
        )
        is_epoch_over, self.is_epoch_over = self.is_epoch_over, False
        is_saved = training.saved_step == state.global_step
        # A resume from an epoch's last step would leave out the evaluation and the save at its end.
        if not is_epoch_over and (is_last or float(state.epoch).is_integer()):
            return result
        purpose = 0
        if is_saved or state.global_step not in self.taken:
            if is_last and not is_saved and training.may_save_its_end():
                training.save(ROUTINE, self.save, state.best_model_checkpoint)
            purpose = self.requests.purpose_here()
            if purpose and training.saved_step != state.global_step:
                training.save(purpose, self.save, state.best_model_checkpoint)
        self.settle()
        if purpose:
            self.requests.finish(state.global_step)
        if not is_last:
            self.rest()
        return result

    def path(self) -> str:
        return os.path.join(self.training.folder, f"checkpoint-{self.trainer.state.global_step}")

    def save_alone(self, ranks: "List[Parts]") -> str:
        survivor, parent = self.survivor, self.training.folder
        resting = self.settled if survivor and survivor.unsettled else self.resting
        assert resting is not None and survivor is not None
        name = f"checkpoint-{survivor.step}"
        has_model = self.model_saved_at == os.path.join(parent, name)
        if survivor.has_dues or has_model or survivor.step in self.taken:
            parent = os.path.join(parent, folders.ASIDE)
        path = os.path.join(parent, name)
        alone.claim(path)
        with with_value(self, "lone", alone.Lone(path, resting, ranks[0])):
            alone.save(self.trainer, resting, ranks, parent)
        return path

    def save(self) -> "Optional[str]":
        trainer, path = self.trainer, self.path()
        # The script may have just saved the model alone there.
        if self.model_saved_at == path:
            self.training.kind = SCRIPTS
        with with_value(self.args, "save_only_model", False):
            with with_value(type(trainer), "_push_from_checkpoint", lambda *_, **__: None):
                trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.control = trainer.callback_handler.on_save(
            self.args, trainer.state, trainer.control
        )
        return None if self.training.kind == SCRIPTS else path

    def save_checkpoint(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        path, step = self.path(), self.trainer.state.global_step
        with self.survivor.joint_save() if self.survivor else nullcontext():
            self.training.note_extras([it for it in self.training.extras if it != path])
            if self.args.save_only_model:
                self.model_saved_at = path
                return original(*arguments, **options)
            result = self.training.timed(lambda: original(*arguments, **options), step, path)
            self.joint_step = step
            return result

    def save_state(
        self,
        original: "Callable[..., object]",
        state: "Any",
        json_path: str,
        *rest: object,
        **options: object,
    ) -> object:
        """That is a checkpoint's last file, and then the older ones are rotated."""
        path, lone = os.path.dirname(json_path), self.lone
        if path == (lone.path if lone else self.path()):
            more = {"waits": alone.waits_of(self.trainer), "epoch": state.epoch}
            more["ranks"] = 1 if self.args.save_on_each_node else self.args.world_size
            if lone and self.survivor:
                # An evaluation may have swapped the weights meanwhile.
                self.survivor.replica.check()
                more.update(lone.amend(state, self.trainer.state))
            stoppers = zip(more["waits"], alone.early_stoppers(self.trainer))
            # Not `should_training_stop`, which a script may also set for a time limit.
            is_finished = "dues" not in more and (
                state.global_step >= state.max_steps
                or any(wait >= it.early_stopping_patience for wait, it in stoppers)
            )
            self.stream.save(path, lone.parts_of_rank_0 if lone else None)
            with open(f"{path}/{folders.MARK}", "w") as file:
                file.write(self.training.mark(state.global_step, is_finished, **more))
        return original(state, json_path, *rest, **options)


def _allow_numbered_cpus() -> None:
    """Trainer loads onto Accelerate's device, and an older PyTorch knows no `cpu:0`."""

    def restore(storage: object, location: str) -> object:
        return storage if location.startswith("cpu:") else None

    sys.modules["torch.serialization"].register_package(999, lambda _: None, restore)


def patch(lasting: Patches, process: Process, module: "Any") -> None:
    def train(
        original: "Callable[..., object]", trainer: "Any", *rest: object, **options: object
    ) -> object:
        if argument(rest, options, 1, "trial") is not None:
            return original(trainer, *rest, **options)
        with ExitStack() as patches:
            try:
                run = _Run(process, trainer)
                run.watch(patches)
                chosen = run.choose(argument(rest, options, 0, "resume_from_checkpoint"))
                rest, options = with_argument(rest, options, 0, "resume_from_checkpoint", chosen)
                patches.callback(process.requests.stop_listening)
                patches.callback(run.training.name_last_finite)
            except Exception as error:
                patches.close()
                process.agent.give_up("resume Trainer by itself", error)
                return original(trainer, *rest, **options)
            result = run.training.run_to_its_end(lambda: original(trainer, *rest, **options))
            run.remove_aside()
            return result

    def listed(
        original: "Callable[..., List[str]]", *arguments: object, **options: object
    ) -> object:
        """Ours take no place in the script's rotation."""
        return [
            it for it in original(*arguments, **options) if folders.kind_of(it) in (SCRIPTS, None)
        ]

    lasting.around(module.Trainer, "train", train)
    for owner in [module, module.Trainer, sys.modules["transformers.trainer_utils"]]:
        for name in {"sort_checkpoints", "_sorted_checkpoints"}.intersection(vars(owner)):
            lasting.around(owner, name, listed)
    _allow_numbered_cpus()

"""--auto-resume for Hugging Face's Trainer, and for what builds on it."""

import json
import os
import re
import sys
from contextlib import ExitStack, suppress

from ..._hook import peers
from ..._hook.agent import given_step, is_partial
from ..._hook.patching import Patches, argument, until_closed, with_argument, with_value
from ..._hook.process import Process
from ..._hook.resuming import EXTRA, SCRIPTS, Found, Training, read_mark, state_bytes
from ..._hook.save_requests import ROUTINE
from ..._hook.survivor import Survivor
from . import alone, setup
from .streams import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, List, Optional, Set

    from ..._hook.resuming import Mark
    from ..._state import Parts

_MARK = "paceline.json"
# Beyond any number of epochs.
_FAR = 1 << 200


def _steps_in(folder: str) -> "List[int]":
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [int(it[11:]) for it in names if re.fullmatch(r"checkpoint-[1-9]\d*", it)]


def _mark_of(path: str) -> "Optional[Mark]":
    with suppress(OSError), open(f"{path}/{_MARK}", "rb") as file:
        return read_mark(file.read())
    return None


def _find(folder: str) -> "Iterator[Found]":
    for step in _steps_in(folder):
        path = os.path.join(folder, f"checkpoint-{step}")
        with suppress(OSError, ValueError), open(f"{path}/trainer_state.json", "rb") as state:
            names, mark = os.listdir(path), _mark_of(path)
            # With `save_only_model` there are none.
            ranks = sum(it.startswith("rng_state") for it in names)
            is_marked_torn = "checkpoint-is-incomplete.txt" in names
            needed = mark["ranks"] if mark and not (is_partial() and step == given_step()) else 1
            if not is_marked_torn and ranks >= needed and json.load(state):
                yield Found(path, mark, step)


def _kind_of(path: str) -> object:
    return (_mark_of(path) or {}).get("kind")


class _Run:
    """One call of `train`."""

    def __init__(self, process: Process, trainer: "Any") -> None:
        self.trainer, self.args, self.requests = trainer, trainer.args, process.requests
        plan = f"{type(trainer.model).__name__} {self.args.max_steps} {self.args.num_train_epochs}"
        self.training = Training(
            process, os.fspath(self.args.output_dir), plan, self.args.world_size
        )
        self.is_epoch_over = self.is_finished = False
        self.step_of_finished: Optional[int] = None
        self.resumed: object = None
        self.model_saved_at: Optional[str] = None
        # Those at which a save of ours would overwrite another checkpoint.
        self.taken: Set[int] = set()
        self.stream = Stream(trainer)
        self.survivor: Optional[Survivor] = None
        self.resting: Optional[alone.RestingState] = None
        # In a survivor's save, rank 0's place in the stream.
        self.parts_of_rank_0: Optional[Parts] = None
        self.has_found = False

    def choose(self, named: object) -> object:
        # `True` means the last, and the script would fail if there were none yet.
        path = os.fspath(named) if isinstance(named, (str, os.PathLike)) else None
        training = self.training
        if named is True:
            last = max(_find(training.folder), key=lambda it: it.age, default=None)
            path = last.path if last else None
        training.note_settings(setup.settings_of(self.trainer))
        found = training.choose(path, _find, [])
        if found is not None:
            training.check_settings(found, *setup.overshoot(found, self.args))
        setup.keep_batch(self.patches, training, self.trainer, found)
        self.has_found = found is not None
        # While this machine was away, the script may have saved under such a name.
        training.note_extras([it for it in training.extras if _kind_of(it) in (EXTRA, None)])
        if found is not None:
            was_finished = found.mark.get("is_finished") and found.mark["plan"] == training.plan
            self.is_finished = bool(
                was_finished or 0 < self.args.max_steps <= int(found.path.rpartition("-")[2])
            )
            # Otherwise a job that is often preempted would never stop early.
            for stopper, wait in zip(self._early_stoppers(), found.mark.get("waits", [])):
                stopper.early_stopping_patience_counter = wait
        taken = peers.rank_0s(f"taken/{training.number}", json.dumps(_steps_in(training.folder)))
        self.taken, self.resumed = set(json.loads(taken)), found.path if found else path
        if self.resumed and not self.args.ignore_data_skip and self.stream.load(str(self.resumed)):
            self.patches.enter_context(with_value(self.args, "ignore_data_skip", True))
        return self.resumed

    def _early_stoppers(self) -> "List[Any]":
        callbacks = self.trainer.callback_handler.callbacks
        return [it for it in callbacks if hasattr(it, "early_stopping_patience_counter")]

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
            self.step_of_finished, state.global_step = state.global_step, _FAR
            self.patches.enter_context(with_value(self.args, "ignore_data_skip", True))
        return state

    def on_train_begin(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        trainer = self.trainer
        if self.step_of_finished is not None:
            trainer.state.global_step = self.step_of_finished
            for name in {"_initial_global_step", "_globalstep_last_logged"}.intersection(
                vars(trainer)
            ):
                setattr(trainer, name, self.step_of_finished)
            self.is_finished, self.step_of_finished = False, None
            trainer._load_rng_state(self.resumed)
        self.training.saved_step = trainer.state.global_step
        self.requests.listen(self.training.folder, state_bytes(trainer.model))
        result = original(*arguments, **options)
        self.stream.watch(self.patches)
        self.survivor = self.training.cover(
            self.patches, lambda: alone.replica_of(trainer), self.save_alone, self.stream.parts
        )
        self.rest()
        return result

    def rest(self) -> None:
        if self.survivor is not None and self.survivor.is_on and not self.survivor.is_resting:
            with self.survivor.turn:
                self.resting = alone.RestingState(self.trainer.state)
                self.survivor.rest(self.trainer.state.global_step)

    def on_epoch_begin(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        control = original(*arguments, **options)
        self.stream.is_epoch_beginning = True
        return control

    def on_step_end(
        self, original: "Callable[..., Any]", *arguments: object, **options: object
    ) -> object:
        if self.survivor is not None:
            # A scaler may have skipped the optimizer.
            self.survivor.leave_rest()
        control = original(*arguments, **options)
        is_due = control.should_evaluate or control.should_save or control.should_training_stop
        # Logging makes a collective, and a resume can do without that one line.
        if not (
            is_due or control.should_epoch_stop or float(self.trainer.state.epoch).is_integer()
        ):
            self.rest()
        return control

    def on_epoch_end(
        self, original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        self.is_epoch_over = True
        if self.survivor is not None:
            self.survivor.leave_rest()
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
        if not is_saved and state.global_step in self.taken:
            return result
        if is_last and not is_saved and training.may_save_its_end():
            training.save(ROUTINE, self.save, state.best_model_checkpoint)
        purpose = self.requests.purpose_here()
        if purpose:
            if training.saved_step != state.global_step:
                training.save(purpose, self.save, state.best_model_checkpoint)
            self.requests.finish(state.global_step)
        if not is_last:
            self.rest()
        return result

    def path(self, state: "Any" = None) -> str:
        step = (state or self.trainer.state).global_step
        return os.path.join(self.training.folder, f"checkpoint-{step}")

    def save_alone(self, ranks: "List[Parts]") -> str:
        state = self.resting and self.resting.whole()
        alone.claim(self.path(state))
        with with_value(self, "parts_of_rank_0", ranks[0]):
            alone.save(self.trainer, state, ranks)
        return self.path(state)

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
        path = self.path()
        if self.survivor is not None:
            self.survivor.leave_rest()
        self.training.note_extras([it for it in self.training.extras if it != path])
        if self.args.save_only_model:
            self.model_saved_at = path
            return original(*arguments, **options)
        return self.training.timed(
            lambda: original(*arguments, **options), self.trainer.state.global_step, path
        )

    def save_state(
        self,
        original: "Callable[..., object]",
        state: "Any",
        json_path: str,
        *rest: object,
        **options: object,
    ) -> object:
        """That is a checkpoint's last file, and then the older ones are rotated."""
        if os.path.dirname(json_path) == self.path(state):
            stoppers = self._early_stoppers()
            waits = [it.early_stopping_patience_counter for it in stoppers]
            # Not `should_training_stop`, which a script may also set for a time limit.
            is_finished = state.global_step >= state.max_steps or any(
                wait >= it.early_stopping_patience for wait, it in zip(waits, stoppers)
            )
            more = {"waits": waits, "epoch": state.epoch}
            more["ranks"] = 1 if self.args.save_on_each_node else self.args.world_size
            if self.parts_of_rank_0 is not None:
                more["needs"] = [it for it in [state.best_model_checkpoint] if it]
            self.stream.save(self.path(state), self.parts_of_rank_0)
            with open(f"{self.path(state)}/{_MARK}", "w") as file:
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
            return run.training.run_to_its_end(lambda: original(trainer, *rest, **options))

    def listed(
        original: "Callable[..., List[str]]", *arguments: object, **options: object
    ) -> object:
        """Ours take no place in the script's rotation."""
        return [it for it in original(*arguments, **options) if _kind_of(it) in (SCRIPTS, None)]

    lasting.around(module.Trainer, "train", train)
    for owner in [module, module.Trainer, sys.modules["transformers.trainer_utils"]]:
        for name in {"sort_checkpoints", "_sorted_checkpoints"}.intersection(vars(owner)):
            lasting.around(owner, name, listed)
    _allow_numbered_cpus()

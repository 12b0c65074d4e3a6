"""--auto-resume for Lightning, under both of its names.

We save just before a batch, when the last one's validation and any epoch's end are behind us.
"""

import glob
import marshal
import os
import signal
import sys
import warnings
import zipfile
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from itertools import islice

from ..._hook import peers
from ..._hook.agent import checkpoint_dir
from ..._hook.patching import Patches, argument, until_closed, with_value
from ..._hook.process import Process
from ..._hook.protocol import News, Slot
from ..._hook.resuming import SCRIPTS, Found, Training, read_mark, state_bytes
from ..._hook.save_requests import ROUTINE, STOP
from ..._hook.survivor import Survivor
from ..._state import randomness, tensors
from .. import weights
from . import setup, skipping, states

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, List, Optional

    from ..._hook.resuming import Mark
    from ..._state import Parts

# In a checkpoint: its mark, the random state with which a lone rank's epoch was shuffled, and each
# rank's random state.
_MARK, _SHUFFLE, _RANDOM = "paceline", "paceline_shuffle", "paceline_random"
# Where FSDP's and DeepSpeed's folders have what is not a tensor.
_IN_FOLDERS = ["meta.pt", "checkpoint/*mp_rank_00_model_states.pt"]
_DCP, _WRITE_SHARDS = "torch.distributed.checkpoint", "_distributed_checkpoint_save"
_NEWEST_READ = 64
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")


def _find(folder: str) -> "Iterator[Found]":
    paths = filter(os.path.exists, glob.glob(os.path.join(glob.escape(folder), "*.ckpt")))
    for path in sorted(paths, key=os.path.getmtime)[-_NEWEST_READ:]:
        inner = [it for name in _IN_FOLDERS for it in glob.glob(f"{glob.escape(path)}/{name}")]
        # Shards that are written in the background come after `meta.pt`.
        if os.path.exists(f"{path}/meta.pt") and not os.path.exists(f"{path}/.metadata"):
            continue
        # Nothing is unpickled, which would be slow and might run code.
        with suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(
            [*inner, path][0]
        ) as file:
            pickle = file.read(next(it for it in file.namelist() if it.endswith("/data.pkl")))
            at = pickle.find(b'{"paceline": ')
            if b"lr_schedulers" in pickle:
                mark = read_mark(pickle[at:]) if at >= 0 else None
                yield Found(path, mark, os.path.getmtime(path))


class _Run:
    """One call of `fit`."""

    def __init__(self, process: Process, trainer: "Any") -> None:
        self.process, self.trainer, self.requests = process, trainer, process.requests
        self.loop, self.checkpointer = trainer.fit_loop.epoch_loop, trainer.checkpoint_callback
        usual = checkpoint_dir() or os.path.join(trainer.default_root_dir, "checkpoints")
        folder = os.fspath(getattr(self.checkpointer, "dirpath", None) or usual)
        if "://" in folder:
            raise ValueError(
                f"{folder} is not a folder; save in --checkpoint-dir, with --checkpoint-url"
            )
        plan = f"{type(trainer.lightning_module).__name__} {trainer.max_steps} {trainer.max_epochs}"
        self.training = Training(process, folder, plan, trainer.world_size)
        # Of the checkpoint that it resumes from.
        self.mark: Mark = {}
        self.was_shuffled_with: Any = None
        self.is_resuming = self.is_saving_exactly = False
        self.shuffled_with: Any = None
        # The epoch of that, and whether it was this one as the last batch began.
        self.shuffled_in, self.has_shuffled = -1, False
        self.replays: Any = None
        # The last step that is saved just as it was before its next batch.
        self.exact_step: Optional[int] = None
        self.setup = setup.Setup(self.training, trainer)
        self.survivor: Optional[Survivor] = None
        # This rank's in the checkpoint, until it is restored. And all ranks', during a save.
        self.random: Optional[Parts] = None
        self.ranks: List[Parts] = []
        # The epoch that the checkpoint is in the midst of, and what undoes its second start.
        self.begun_epoch = -1
        self.restore_states: Callable[[], None] = lambda: None

    def _versions(self) -> "List[str]":
        """A logger gives each attempt a folder of its own."""
        folder, loggers = os.path.abspath(self.training.folder), self.trainer.loggers
        version, name = os.path.split(folder)
        is_loggers = (
            name == "checkpoints" and loggers and version.endswith(str(loggers[0].version or ""))
        )
        if not is_loggers or not os.path.isdir(os.path.dirname(version)):
            return []
        root = os.path.abspath(loggers[0].save_dir or self.trainer.default_root_dir)
        is_inside = os.path.dirname(version).startswith(root)
        return (
            glob.glob(f"{glob.escape(os.path.dirname(version))}/*/checkpoints") if is_inside else []
        )

    def choose(self, named: object) -> object:
        path = os.fspath(named) if isinstance(named, (str, os.PathLike)) else None
        found = self.training.choose(path, _find, self._versions())
        self.setup.resumes_from(found)
        return found.path if found else named

    def loaded(self, checkpoint: "Dict[str, Any]") -> None:
        self.is_resuming = bool(checkpoint)
        self.mark = read_mark(checkpoint.get(_MARK, "").encode()) or {}
        self.was_shuffled_with = checkpoint.get(_SHUFFLE) if peers.world() == 1 else None
        ranks = checkpoint.get(_RANDOM, [])
        self.random = tensors.unstored(ranks[peers.rank()]) if peers.rank() < len(ranks) else None

    def watch(self, patches: ExitStack) -> None:
        trainer, data = self.trainer, sys.modules["torch.utils.data"]
        samplers = [data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler]
        replace = partial(until_closed, patches)
        replace(type(trainer), "_run_stage", self.run_stage)
        replace(type(trainer), "save_checkpoint", self.save_checkpoint)
        replace(type(trainer._checkpoint_connector), "dump_checkpoint", self.dump)
        replace(type(trainer._checkpoint_connector), "restore_training_state", self.setup.restoring)
        for sampler in samplers if peers.world() == 1 else []:
            replace(sampler, "__iter__", self.shuffle)

    def run_stage(
        self, original: "Callable[..., object]", trainer: "Any", *rest: object, **options: object
    ) -> object:
        if trainer is not self.trainer or not trainer.training:
            return original(trainer, *rest, **options)
        # Lightning's handler makes a collective, in the midst of whichever the ranks are in.
        with suppress(KeyError, TypeError, ValueError):
            signal.signal(
                signal.SIGTERM, trainer._signal_connector._original_handlers[signal.SIGTERM]
            )
        stoppers = (
            trainer.early_stopping_callbacks if self.mark.get("run") == self.training.run else []
        )
        trainer.should_stop |= any(it.stopped_epoch > 0 for it in stoppers)
        self.training.saved_step = self.exact_step = trainer.global_step
        if self.is_resuming:
            self.setup.check()
            self._prepare_resume()
        with ExitStack() as patches:
            until_closed(patches, type(trainer.fit_loop), "on_advance_start", self.before_epoch)
            until_closed(patches, type(trainer.fit_loop), "advance", self.epoch)
            until_closed(patches, type(self.loop), "on_run_start", self.begin_epoch)
            until_closed(patches, type(self.loop), "advance", self.batch)
            patches.callback(self.requests.stop_listening)
            patches.callback(self.training.name_last_finite)
            self.requests.listen(self.training.folder, state_bytes(trainer.lightning_module))
            self.survivor = self.training.cover(
                patches, lambda: states.replica_of(trainer), self.save_alone
            )
            result = self.training.run_to_its_end(lambda: original(trainer, *rest, **options))
            if self.training.saved_step != trainer.global_step and self.training.may_save_its_end():
                self.training.save(ROUTINE, self.save)
            return result

    def _prepare_resume(self) -> None:
        # We say that ourselves, where it is true.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        loop = self.trainer.fit_loop
        epochs = loop.epoch_progress
        if epochs.current.started > epochs.current.processed:
            self.begun_epoch = epochs.current.processed
        if loop.restarting and epochs.current.processed == epochs.current.started:
            # Under `max_steps` it would go back into the epoch that has ended.
            loop._restarting = self.loop.restarting = False
            epochs.current.completed, epochs.total.completed = (
                epochs.current.processed,
                epochs.total.processed,
            )

    def before_epoch(
        self, original: "Callable[..., object]", loop: "Any", *rest: object, **options: object
    ) -> object:
        if loop is self.trainer.fit_loop:
            self.setup.check()
            if self.is_resuming and loop.epoch_progress.current.processed == self.begun_epoch:
                self.restore_states = states.keep(self.trainer)
            elif self.random is not None:
                randomness.restore(self.random)
        return original(loop, *rest, **options)

    def epoch(
        self, original: "Callable[..., object]", loop: "Any", *rest: object, **options: object
    ) -> object:
        progress = self.loop.batch_progress
        if loop is self.trainer.fit_loop and self.is_resuming:
            if getattr(loop, "restarted_mid_epoch", False):
                # This process has not had them, and scripts set up an epoch's state there.
                call = sys.modules[type(loop).__module__].call
                call._call_callback_hooks(self.trainer, "on_train_epoch_start")
                call._call_lightning_module_hook(self.trainer, "on_train_epoch_start")
            # What they have changed, the checkpoint had already.
            self.restore_states()
            self.restore_states = lambda: None
            is_within_a_batch = progress.total.processed == progress.total.completed + 1
            if is_within_a_batch and not hasattr(self.loop, "restarted_on_train_batch_end"):
                # An older Lightning would make that batch's step again.
                progress.increment_completed()
                self.loop._batches_that_stepped += 1
        return original(loop, *rest, **options)

    def begin_epoch(
        self, original: "Callable[..., object]", loop: "Any", *rest: object, **options: object
    ) -> object:
        if loop is self.loop and self.is_resuming:
            self.is_resuming = False
            random, self.random = self.random, None
            # After a save at an epoch's end, the new epoch's loader has yet to draw its seeds.
            is_drawn = self.mark.get("is_exact") or loop.batch_progress.current.ready
            random = random if is_drawn else None
            self._skip_used_batches(argument(rest, options, 0, "data_fetcher"))
            original(loop, *rest, **options)
            if random is not None:
                randomness.restore(random)
            if self.mark.get("is_exact"):
                # Otherwise it validates again, and leaves out the schedulers at the epoch's end.
                self.trainer.fit_loop._restarting = loop.restarting = False
            return None
        return original(loop, *rest, **options)

    def _skip_used_batches(self, fetcher: "Any") -> None:
        used, loaders = self.loop.batch_progress.current.ready, fetcher.combined_loader.flattened
        keep_their_place = hasattr(fetcher.combined_loader, "_load_state_dicts") and all(
            hasattr(it, "load_state_dict") for it in loaders
        )
        if keep_their_place or self.loop._num_ready_batches_reached():
            return
        has_state = self.was_shuffled_with is not None and len(loaders) == 1
        obstacles = [skipping.obstacle(it, has_state or not used) for it in loaders]
        is_resized = self.mark.get("world", self.training.world) != self.training.world
        if is_resized and not self.setup.has_kept_its_place:
            obstacles.append("the number of ranks has changed")
        obstacle = next(filter(None, obstacles), None)
        if obstacle is None:
            is_drawn = used or (self.mark.get("is_exact") and self.mark.get("has_shuffled"))
            self.replays = self.was_shuffled_with if is_drawn else None
            skipping.skip(fetcher, used)
        elif used:
            self.process.agent.send(News.REPEATS)
            advice = "give the loader a DistributedSampler, or a state_dict and a load_state_dict"
            self.training.remark(
                News.WARNS,
                f"Lightning resumes {used} batches into an epoch, but its loader begins that "
                f"again, as {obstacle}; {advice}",
            )

    def shuffle(self, original: "Callable[[object], Any]", sampler: object) -> "Iterator[object]":
        loaders, indices = (
            getattr(self.trainer.fit_loop._combined_loader, "flattened", []),
            original(sampler),
        )
        if len(loaders) == 1 and skipping.sampler_of(loaders[0]) is sampler:
            generator, replays, self.replays = skipping.generator_of(sampler), self.replays, None
            now = generator.get_state()
            self.shuffled_with = now if replays is None else replays
            self.shuffled_in = self.trainer.current_epoch
            generator.set_state(self.shuffled_with)
            first = list(islice(indices, 1))
            if replays is not None and vars(sampler)["generator"] is None:
                # The global generator has been restored to a later moment.
                generator.set_state(now)
            yield from first
        yield from indices

    def batch(
        self, original: "Callable[..., object]", loop: "Any", *rest: object, **options: object
    ) -> object:
        trainer = self.trainer
        is_accumulating = loop.batch_progress.current.ready % trainer.accumulate_grad_batches
        if loop is self.loop and not is_accumulating:
            self.rest()
            purpose = trainer.global_step and self.requests.purpose_here()
            if purpose:
                if self.exact_step != trainer.global_step:
                    with ExitStack() as patches:
                        if purpose == ROUTINE:
                            self._write_shards_later(patches)
                        self.training.save(purpose, lambda: self.save(purpose == STOP))
                    self.exact_step = trainer.global_step
                self.requests.finish(trainer.global_step)
                self.rest()
        return original(loop, *rest, **options)

    def _write_shards_later(self, patches: ExitStack) -> None:
        module = sys.modules[type(self.trainer.strategy).save_checkpoint.__module__]
        if hasattr(module, _WRITE_SHARDS) and hasattr(import_module(_DCP), "async_save"):
            spare = self.process.steps.page[Slot.SPARE_MEMORY]
            write = partial(self.training.shards.write, spare_bytes=spare)
            patches.enter_context(with_value(module, _WRITE_SHARDS, write))

    def rest(self) -> None:
        if self.survivor is not None:
            # A scaler, or the module itself, may have skipped the optimizer.
            with self.survivor.turn:
                self.survivor.leave_rest()
                self.has_shuffled = self.shuffled_in == self.trainer.current_epoch
                self.survivor.rest(self.trainer.global_step)

    def save_alone(self, ranks: "List[Parts]") -> str:
        trainer = self.trainer
        self.ranks, self.is_saving_exactly = ranks, True
        try:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        finally:
            self.ranks, self.is_saving_exactly = [], False
        states.write(trainer, checkpoint, self.path())
        return self.path()

    def path(self) -> str:
        training = self.training
        name = f"paceline-{training.run[:8]}-{training.number}-step={self.trainer.global_step}.ckpt"
        return os.path.join(training.folder, name)

    def _scripts_last(self) -> "Optional[str]":
        """Where the script will look in a new run, if we may save there as its callback does."""
        checkpointer = self.checkpointer
        if getattr(checkpointer, "save_last", None) is not True or checkpointer.save_weights_only:
            return None
        path = checkpointer.format_checkpoint_name(
            checkpointer._monitor_candidates(self.trainer), checkpointer.CHECKPOINT_NAME_LAST
        )
        is_free = (
            not os.path.lexists(checkpointer.last_model_path or path)
            or checkpointer.last_model_path
        )
        path = checkpointer.last_model_path or path
        may = is_free and not os.path.islink(path) and os.path.dirname(path) == self.training.folder
        # The file that is there may be the last with finite weights.
        weights.check(
            self.process, self.trainer.lightning_module.parameters(), self.process.steps.number
        )
        may = may and self.process.steps.are_weights_finite
        if peers.rank_0s(f"last/{self.training.number}", str(bool(may))) != "True":
            return None
        checkpointer.last_model_path = path
        return str(path)

    def save(self, is_for_a_stop: bool = False) -> "Optional[str]":
        training, last = self.training, self._scripts_last() if is_for_a_stop else None
        self.is_saving_exactly = True
        training.kind = SCRIPTS if last else training.kind
        try:
            self.trainer.save_checkpoint(last or self.path())
        finally:
            self.is_saving_exactly = False
        return None if last else self.path()

    def save_checkpoint(
        self,
        original: "Callable[..., object]",
        trainer: "Any",
        filepath: "Any",
        *rest: object,
        **options: object,
    ) -> object:
        is_whole = trainer is self.trainer and not options.get("weights_only", rest and rest[0])

        def save() -> object:
            if self.survivor is not None:
                self.survivor.leave_rest()
            self.training.shards.wait()
            # All ranks come here, as it ends in a barrier.
            own = marshal.dumps(randomness.capture())
            self.ranks = [*map(marshal.loads, peers.gather("random", own) if is_whole else [])]
            try:
                return original(trainer, filepath, *rest, **options)
            finally:
                self.ranks = []

        if not is_whole or os.path.dirname(os.fspath(filepath)) != self.training.folder:
            return save()
        return self.training.timed(save, trainer.global_step, os.fspath(filepath))

    def _is_finished(self) -> bool:
        trainer = self.trainer
        epochs = trainer.fit_loop.epoch_progress.current.processed
        has_stopped = any(it.stopped_epoch > 0 for it in trainer.early_stopping_callbacks)
        return (
            has_stopped
            or 0 < trainer.max_steps <= trainer.global_step
            or 0 < trainer.max_epochs <= epochs
        )

    def dump(
        self, original: "Callable[..., Any]", connector: "Any", *rest: object, **options: object
    ) -> object:
        checkpoint = original(connector, *rest, **options)
        if connector.trainer is self.trainer and "lr_schedulers" in checkpoint:
            more: Dict[str, Any] = {
                "is_exact": self.is_saving_exactly,
                "has_shuffled": self.has_shuffled,
            }
            more["epoch"] = self.trainer.fit_loop.epoch_progress.current.processed
            if getattr(self.process.saves(), "is_alone", False):
                more["needs"] = states.best_paths(self.trainer)
            step = checkpoint["global_step"]
            checkpoint[_MARK] = self.training.mark(step, self._is_finished(), **more)
            if self.shuffled_with is not None:
                checkpoint[_SHUFFLE] = self.shuffled_with
            if self.ranks:
                checkpoint[_RANDOM] = [tensors.stored(it) for it in self.ranks]
        return checkpoint


def patch(lasting: Patches, process: Process, module: "Any") -> None:
    def run(
        original: "Callable[..., object]", trainer: "Any", *rest: object, **options: object
    ) -> object:
        is_tuning = any(type(it).__name__ in _TUNERS and it._early_exit for it in trainer.callbacks)
        if trainer.state.fn != "fit" or trainer.fast_dev_run or is_tuning:
            return original(trainer, *rest, **options)
        is_first = True

        def resume(
            start: "Callable[..., object]",
            connector: "Any",
            checkpoint_path: object = None,
            *later: object,
            **more: object,
        ) -> None:
            """By now the ranks have met, and the callbacks know their folders."""
            nonlocal is_first
            run = None
            if is_first and connector.trainer is trainer:
                is_first = False
                try:
                    run = _Run(process, trainer)
                    checkpoint_path = run.choose(checkpoint_path)
                    run.watch(patches)
                except Exception as error:
                    process.agent.give_up("resume Lightning by itself", error)
            start(connector, checkpoint_path, *later, **more)
            if run is not None:
                run.loaded(connector._loaded_checkpoint)

        with ExitStack() as patches:
            until_closed(patches, type(trainer._checkpoint_connector), "resume_start", resume)
            return original(trainer, *rest, **options)

    lasting.around(module.Trainer, "_run", run)

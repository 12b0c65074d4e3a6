"""What a Lightning training is set up with, and keeping its batch on another number of ranks."""

from ..._hook.protocol import News
from ..._hook.resuming import Found, Training
from ..._state import settings
from . import skipping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional


class Setup:
    def __init__(self, training: Training, trainer: "Any") -> None:
        self.training, self.trainer = training, trainer
        # As the script has set it.
        self.accumulation = self.expected = trainer.accumulate_grad_batches
        self.found: Optional[Found] = None
        self.is_checked = self.is_size_fixed = self.has_kept_its_place = False
        self.optimizers: Dict[str, Any] = {}

    def resumes_from(self, found: "Optional[Found]") -> None:
        """Before the optimizers are made, as their schedules may count the steps."""
        self.found = found
        rows = found.mark.get("settings", {}).get("batch_size") if found else None
        if rows and self._can_accumulate():
            self._accumulate(rows)

    def restoring(
        self, original: "Callable[..., object]", *rest: "Any", **options: object
    ) -> object:
        if rest[0].trainer is self.trainer:
            self.optimizers = settings.of_optimizers(self.trainer.optimizers)
        return original(*rest, **options)

    def _can_accumulate(self) -> bool:
        names = {type(it).__name__ for it in [*self.trainer.callbacks, self.trainer.strategy]}
        is_its_own = names & {"GradientAccumulationScheduler", "DeepSpeedStrategy"}
        return self.trainer.lightning_module.automatic_optimization and not is_its_own

    def _accumulate(self, rows: int) -> None:
        training = self.training
        training.batch = training.batch_to_keep(
            self.found, rows * self.accumulation * training.world
        )
        self._set(max(1, training.batch // (rows * training.world)))

    def _set(self, accumulation: int) -> None:
        if accumulation != self.expected:
            self.trainer.accumulate_grad_batches = self.expected = accumulation

    def check(self) -> None:
        """All ranks call it once the checkpoint is loaded, and as each epoch begins."""
        if not self.is_checked:
            self._check()
        if self.trainer.accumulate_grad_batches != self.expected and not self.is_size_fixed:
            # The script sets its accumulation itself, as it trains.
            self.is_size_fixed = True
            world = self.found.mark.get("world") if self.found else None
            self.training.require_size(self.found, *[world or self.training.world] * 2)

    def _check(self) -> None:
        self.is_checked, training, trainer = True, self.training, self.trainer
        trainer.fit_loop.setup_data()
        loaders = getattr(trainer.fit_loop._combined_loader, "flattened", [])
        batches = getattr(loaders[0], "batch_sampler", None) if loaders else None
        rows = getattr(batches, "batch_size", None) or 1
        own = {**self.optimizers, "batch_size": rows, settings.BATCH: rows * self.accumulation}
        own["gradient_clip_val"] = trainer.gradient_clip_val
        # Lightning's loaders may be others in each epoch.
        if len(loaders) == 1 and not trainer.reload_dataloaders_every_n_epochs:
            own.update(settings.of_data(getattr(loaders[0], "dataset", loaders[0])))
        training.note_settings(own)
        if self.found is not None:
            training.check_settings(self.found, *self._overshoot(self.found.mark))
        # Only that sampler gives the same rows in a step on any number of ranks.
        samplers = [type(skipping.sampler_of(it)).__name__ for it in loaders]
        self._keep_batch(training.settings["batch_size"], samplers == ["DistributedSampler"])

    def _overshoot(self, mark: "Dict[str, Any]") -> "List[str]":
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs or 0
        ends = (
            [("step", steps), ("epoch", epochs)] if mark.get("plan") != self.training.plan else []
        )
        return [f"it is past {name} {end}" for name, end in ends if 0 < end < mark.get(name, 0)]

    def _keep_batch(self, rows: int, has_one_order: bool) -> None:
        training, mark = self.training, self.found.mark if self.found else {}
        world = mark.get("world", training.world)
        if not (has_one_order and self._can_accumulate()):
            self._set(self.accumulation)
            return training.require_size(self.found, world, world)
        self._accumulate(rows)
        training.require_size(
            self.found, 1, training.batch // rows if training.batch % rows == 0 else 1
        )
        before = mark.get("settings", {}).get("batch_size", 0) * world
        if before and world != training.world:
            progress = self.trainer.fit_loop.epoch_loop.batch_progress.current
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress, name, getattr(progress, name) * before // (rows * training.world))
            self.has_kept_its_place = True
        count = self.expected
        if count != self.accumulation:
            text = f"to keep its {training.batch} rows a step, each rank takes {count} x {rows}"
            training.remark(News.SAYS, text)

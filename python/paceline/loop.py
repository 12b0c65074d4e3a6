"""`paceline.Loop`, which saves and resumes a plain training loop. docs/loop.md is its manual."""

import os
import sys
from contextlib import contextmanager

import torch
from torch.optim import optimizer as optimizers

from ._hook.patching import uncompiled
from ._loop.checkpoints import Checkpoints
from ._loop.contents import Contents
from ._loop.files import KEY
from ._loop.passes import Passes
from ._state import randomness

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, TypeVar, Union

    from ._state import Parts
    from ._state.place import Place

    Batch = TypeVar("Batch")

_EPOCHS, _STEPS, _BATCHES = "epochs", "steps", "batches"


class _Fresh:
    """An iterator that ends with its `for` statement, even if a progress bar still has it."""

    def __init__(self, begin: "Callable[[], Iterator[Any]]") -> None:
        self._begin = begin
        self._own: Optional[Iterator[Any]] = None

    def __iter__(self) -> "Iterator[Any]":
        return self._own or self._begin()

    def __next__(self) -> "Any":
        self._own = iter(self)
        return next(self._own)


class Loop:
    """Saves `state` in `folder` now and then, and loads the newest checkpoint that is there.

    Each value has a `state_dict`, or is a dict. Every rank makes one, and iterates alike.
    """

    def __init__(self, folder: "Union[str, os.PathLike[str]]", **state: "Any") -> None:
        if KEY in state:
            raise ValueError(f"paceline.Loop keeps the name {KEY} for itself")
        self._contents = Contents(state)
        self._checkpoints = Checkpoints(os.fspath(folder), self._contents, self._parts)
        at = self._checkpoints.resumed
        self.step: int = at.get("step", 0)
        self._epoch: int = at.get("epoch", 0)
        self._passes = Passes(at, self._checkpoints.place)
        # The iterator whose end is the training's, and whether `steps` says where a step ends.
        self._owner: Optional[str] = None
        self._is_stepping = False
        # Since the last count: by optimizer its updates, and the rows that were read.
        self._updates: Dict[int, int] = {}
        self._rows = self._reads = 0
        # No gradient is waiting for its update.
        self._can_rest = True
        self._hooks: List[Any] = []
        self._loaders: Dict[str, object] = {}

    def steps(self, total: int) -> "Iterator[int]":
        """Counts from `step` up to `total`."""
        self._look_around(goes_on=self.step < total)
        return _Fresh(lambda: self._steps(total))

    def epochs(self, count: int) -> "Iterator[int]":
        """Counts up to `count`, from the epoch that the checkpoint is in."""
        self._look_around(goes_on=self._epoch < count)
        return _Fresh(lambda: self._epochs(count))

    def batches(self, loader: "Iterable[Batch]") -> "Iterator[Batch]":
        """One pass over `loader`, less the batches that the checkpoint has had."""
        return _Fresh(lambda: self._batches(loader))

    def _batches(self, loader: "Any") -> "Iterator[Any]":
        passes, slot = self._passes, self._passes.take_slot(self._is_stepping)
        if slot is None:
            return
        with self._running(_BATCHES) as is_owner:
            if slot == 0:
                name = next((name for name, it in self._loaders.items() if it is loader), "")
                self._checkpoints.note_data(loader, name, is_compared=0 in passes.awaited)
                self._checkpoints.arrive(_BATCHES)
            place = passes.begin(slot, loader, self._checkpoints.note_skip)
            try:
                if place is not None:
                    yield from self._pass(place, leads=slot == 0)
            finally:
                passes.open.pop(slot, None)
            if is_owner and not self._is_stepping:
                self._finish(_BATCHES)

    def _steps(self, total: int) -> "Iterator[int]":
        is_in_an_epoch = self._owner == _EPOCHS and not self._passes.open
        if is_in_an_epoch and self.step >= total and self._checkpoints.has_arrived:
            raise ValueError(f"loop.steps({total}) counts the steps of all epochs, and is used up")
        with self._running(_STEPS) as is_owner:
            self._is_stepping = True
            if self._passes.open and self.step == self._checkpoints.resumed.get("step", 0):
                self._passes.ahead = self._reads
            try:
                self._checkpoints.expect(total)
                if self.step <= total:
                    self._checkpoints.arrive(_STEPS)
                while self.step < total:
                    self._rest(_STEPS)
                    yield self.step
                    self._count(1)
            finally:
                self._is_stepping = False
            if is_owner:
                self._finish(_STEPS)

    def _epochs(self, count: int) -> "Iterator[int]":
        with self._running(_EPOCHS) as is_owner:
            if self._epoch <= count:
                self._checkpoints.arrive(_EPOCHS)
            while self._epoch < count:
                step, passes = self.step, self._passes
                if passes.awaited and self._is_stepping:
                    self._checkpoints.keep_until_the_pass()
                passes.begin_epoch(bool(passes.awaited) or not self._checkpoints.has_arrived)
                yield self._epoch
                # The script may go through its loader by itself.
                is_opaque = not (self._is_stepping or passes.begun or self.step != step)
                if not self._is_stepping:
                    self._count(max(self._updates.values(), default=0))
                self._epoch += 1
                passes.end_epoch()
                if is_opaque and self._epoch < count:
                    self._rest(_EPOCHS)
            if is_owner:
                self._finish(_EPOCHS)

    def _pass(self, place: "Place", leads: bool) -> "Iterator[Any]":
        """`leads`: it is not inside another pass, or beside one."""
        modules = self._contents.modules.values()
        try:
            while True:
                is_training = torch.is_grad_enabled() and (
                    not modules or any(it.training for it in modules)
                )
                may_rest = leads and is_training and not self._is_stepping and self._can_rest
                before = None
                # A resume must have a batch to come to, or the code after the pass would find its
                # variables unset. So without a length, the step ends once that has been read.
                if may_rest and place.is_surely_unfinished():
                    self._rest(_BATCHES)
                elif may_rest:
                    before = {**randomness.capture(), **self._parts()}
                batch = next(place, place)
                if batch is place:
                    return
                if before is not None:
                    self._rest(_BATCHES, before)
                self._rows += place.rows * is_training
                self._reads += leads
                yield batch
                if leads and not self._is_stepping:
                    self._count(
                        bool(self._updates) or (is_training and not self._contents.optimizers)
                    )
        finally:
            if leads and not self._is_stepping and self._updates:
                # The script has left the pass by itself.
                self._count(1)

    def _count(self, steps: int) -> None:
        has_updated = bool(self._updates) or not self._contents.optimizers
        if steps or self._rows:
            self._can_rest = has_updated
        self.step += steps
        if steps and has_updated:
            place = self._passes.open.get(0)
            is_whole = place is not None and place.is_surely_unfinished()
            self._checkpoints.note_step(self._rows, is_whole)
            self._rows = 0
        self._updates.clear()

    def _position(self, iterator: str) -> "Dict[str, Any]":
        passes = {"passes": self._passes.counts(), "ahead": self._passes.ahead}
        return {"iterator": iterator, "step": self.step, "epoch": self._epoch, **passes}

    def _parts(self) -> "Parts":
        return {**self._passes.parts(), **self._contents.small_parts()}

    def _rest(self, iterator: str, parts: "Optional[Parts]" = None) -> None:
        if self._can_rest:
            self._checkpoints.rest(self._position(iterator), parts)

    def _finish(self, iterator: str) -> None:
        self._checkpoints.finish(self._position(iterator))

    @contextmanager
    def _running(self, iterator: str) -> "Iterator[bool]":
        """Gives whether this is the outermost iterator."""
        if self._owner is not None:
            # A script may read its first batch before it begins to count steps.
            is_owner = iterator == _STEPS and bool(self._passes.open)
            self._owner = iterator if is_owner else self._owner
        else:
            is_owner, self._owner = True, iterator
            self._hooks = [
                optimizers.register_optimizer_step_pre_hook(
                    uncompiled(lambda *it: self._updating(it[0]))
                ),
                optimizers.register_optimizer_step_post_hook(
                    uncompiled(lambda *it: self._updated(it[0]))
                ),
            ]
        try:
            yield is_owner
        finally:
            if is_owner and self._owner == iterator:
                self._owner = None
                for hook in self._hooks:
                    hook.remove()
                self._checkpoints.leave()

    def _updating(self, optimizer: "Any") -> None:
        if not self._contents.has(optimizer):
            raise RuntimeError(
                f"this {type(optimizer).__name__} steps, but paceline.Loop was not given it, so a "
                "resume would lose its state; pass it too, as in optimizer=optimizer"
            )

    def _updated(self, optimizer: object) -> None:
        if not self._checkpoints.is_saving:
            self._updates[id(optimizer)] = self._updates.get(id(optimizer), 0) + 1

    def _look_around(self, goes_on: bool) -> None:
        """A run that has finished comes to no `batches`, yet its data may be other than it was."""
        frame, resumed = sys._getframe(2), self._checkpoints.resumed
        self._checkpoints.is_extended |= goes_on and resumed.get("is_finished", False)
        visible = {**frame.f_globals, **frame.f_locals}.items()
        kind = torch.utils.data.DataLoader
        self._loaders = {
            name: it
            for name, it in visible
            if issubclass(type(it), kind) or "DataLoader" in type(it).__name__
        }
        name = resumed.get("loader", "")
        if name in self._loaders and not self._checkpoints.has_arrived:
            self._checkpoints.note_data(self._loaders[name], name, is_compared=True)

"""A shuffling DistributedSampler that gives a training the same order in two epochs in a row."""

import sys
from weakref import WeakKeyDictionary, ref

import torch

from .._hook.stacks import own_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Optional

    from .clues import Clues

# Of each pass over a loader. Two steps must fit, with gradient accumulation.
BATCHES_WATCHED = 256


class Pass:
    def __init__(self, sampler: "Any", step: int) -> None:
        self.sampler, self.first_step, self.place = ref(sampler), step, own_line()
        self.order = (sampler.seed + sampler.epoch, sampler.rank, len(sampler))
        # The steps made before the first backward pass on a batch of it.
        self.made_before: Optional[int] = None
        self.is_judged = False


def _shuffler(sampler: "Any") -> "Any":
    """A subclass with an order of its own may need no `set_epoch`."""
    kind = sys.modules["torch.utils.data.distributed"].DistributedSampler
    if type(sampler).__iter__ is torch.utils.data.BatchSampler.__iter__:
        sampler = sampler.sampler
    return sampler if type(sampler).__iter__ is kind.__iter__ and sampler.shuffle else None


class Orders:
    def __init__(self, clues: "Clues") -> None:
        self.clues, self.steps = clues, clues.steps
        self.passes: WeakKeyDictionary[Any, Optional[Pass]] = WeakKeyDictionary()
        # The dataset, the optimizer and the order of the last pass that was trained on.
        self.last: Any = None

    def batch(self, batches: "Any") -> "Optional[Pass]":
        if getattr(batches, "_num_yielded", 0) == 1:
            given = getattr(batches, "_index_sampler", None)
            sampler = _shuffler(given) if hasattr(given, "__iter__") else None
            self.passes[batches] = None if sampler is None else Pass(sampler, self.clues.step())
        found = self.passes.get(batches)
        return found if found and not found.is_judged and torch.is_grad_enabled() else None

    def trained_on(self, it: Pass) -> None:
        """An evaluation may keep its order, and may compute gradients. It makes no steps."""
        sampler = it.sampler()
        if it.made_before is None:
            it.made_before = self.steps.made
        elif self.steps.made > it.made_before and sampler is not None:
            # Another optimizer is another training, as in a sweep.
            this = (_identity(sampler.dataset), _identity(self.steps.leader()), it.order)
            it.is_judged, before, self.last = True, self.last, this
            if before == this:
                self.clues.send("same_order", it.first_step, it.place)


def _identity(owner: object) -> object:
    """An address may be used again, but then the weak reference differs. A list can have none."""
    return id(owner), ref(owner) if hasattr(owner, "__weakref__") else None

"""A shuffling DistributedSampler that gives a training the same order in two epochs in a row."""

import sys
from weakref import WeakKeyDictionary, ref

import torch

from .._hook.stacks import own_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Optional

    from .clues import Clues

# Of each pass over a loader. Two steps must fit, with gradient accumulation.
BATCHES_WATCHED = 256
_DATASETS_KEPT = 16


class Pass:
    def __init__(self, sampler: "Any", step: int) -> None:
        self.sampler, self.first_step, self.place = ref(sampler), step, own_line()
        self.order = (sampler.seed + sampler.epoch, sampler.rank, len(sampler))
        # The steps made before the last backward pass that followed a batch of it.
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
        # By dataset, the optimizer and the order of the last pass that was trained on.
        self.last: Dict[int, object] = {}

    def batch(self, batches: "Any") -> "Optional[Pass]":
        if getattr(batches, "_num_yielded", 0) == 1:
            given = getattr(batches, "_index_sampler", None)
            sampler = _shuffler(given) if hasattr(given, "__iter__") else None
            self.passes[batches] = None if sampler is None else Pass(sampler, self.clues.step())
        found = self.passes.get(batches)
        return found if found and not found.is_judged and torch.is_grad_enabled() else None

    def trained_on(self, it: Pass) -> None:
        """An evaluation may compute gradients too, but it feeds no two steps in a row."""
        sampler = it.sampler()
        made_before, it.made_before = it.made_before, self.steps.made
        if self.steps.made - 1 == made_before and sampler is not None:
            # Another optimizer is another training, as in a sweep.
            this = (_identity(sampler.dataset), _identity(self.steps.leader()), it.order)
            it.is_judged, before = True, self.last.pop(id(sampler.dataset), None)
            self.last = {
                **dict(list(self.last.items())[-_DATASETS_KEPT:]),
                id(sampler.dataset): this,
            }
            if before == this:
                self.clues.send("same_order", it.first_step, it.place)


def _identity(owner: object) -> object:
    """An address may be used again, but then the weak reference differs. A list can have none."""
    return id(owner), ref(owner) if hasattr(owner, "__weakref__") else None

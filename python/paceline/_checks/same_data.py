"""Data-parallel ranks that train on the same batches.

Ranks may well read one batch and each take a part of it, and may well compute one loss from
different batches. So both the batches and the losses must be alike.
"""

import zlib
from _thread import get_ident
from collections.abc import Mapping
from weakref import ref

import torch

from .._hook.stacks import own_line
from .._state.tensors import to_bytes
from .clues import is_witness, members
from .tensors import local, spread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Optional

    from .clues import Clues
    from .tensors import Reader

# The first steps have collectives and warm-ups of their own.
_UPDATES_SKIPPED, _PASSES, _UPDATES_AT_MOST = 2, 4, 64
_VALUES, _ITEMS, _DEPTH = 1024, 32, 4


def _contents(batch: "Any", depth: int = 0) -> "List[object]":
    """Nothing for what it cannot read, which the loss then stands for."""
    if isinstance(batch, torch.Tensor):
        is_plain = batch.is_cpu and batch.layout == torch.strided and not batch.is_nested
        tensor = local(batch) if is_plain else None
        return [] if tensor is None else [zlib.crc32(to_bytes(spread(tensor, _VALUES)))]
    if isinstance(batch, (str, int, float)):
        return [batch[:_VALUES] if isinstance(batch, str) else batch]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if depth >= _DEPTH or not isinstance(batch, (Mapping, list, tuple)):
        return []
    return [it for _, part in zip(range(_ITEMS), parts) for it in _contents(part, depth + 1)]


def _randomness() -> object:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [zlib.crc32(to_bytes(it.get_state())) for it in generators]


class SameData:
    def __init__(self, clues: "Clues", reader: "Reader") -> None:
        self.clues, self.reader = clues, reader
        # Until the clues are sent. A strong reference would keep its threads.
        self.group: Optional[Callable[[], Any]] = None

    def begin(self, group: "Any") -> None:
        if self.group is None and is_witness(group):
            self.group, self.members, self.updates = ref(group), members(group), 0
            self.batches: List[object] = []
            self.losses: List[str] = []
            self.latest: List[object] = []
            self.passes, self.place = 0, ""
            # As of the last batch, and whether it has changed between a batch and its loss.
            self.randomness: object = None
            self.is_random = False
            # The group's collectives as of the last update, and whether a loss came before another.
            self.entered, self.is_loss_own = -1, False

    def _entered(self) -> int:
        group = self.group and self.group()
        return int(group._get_sequence_number_for_group()) if group else -2

    def updated(self) -> None:
        if self.group is not None:
            self.updates += 1
            if self.updates > _UPDATES_AT_MOST:
                self.group = None
            else:
                self.entered = self._entered()

    def batch(self, batch: object) -> None:
        if self.updates >= _UPDATES_SKIPPED and get_ident() == self.clues.steps.thread:
            self.latest = _contents(batch)
            self.randomness, self.place = _randomness(), own_line()

    def loss(self, loss: "Any") -> None:
        if self.updates < _UPDATES_SKIPPED or self.passes >= _PASSES:
            return
        self.passes, self.place = self.passes + 1, self.place or own_line()
        self.is_loss_own |= self.entered == self._entered()
        if self.latest:
            self.batches.append(self.latest)
            self.is_random |= self.randomness != _randomness()
            self.latest = []
        self.reader.read(loss, self._note)

    def _note(self, values: "List[Any]") -> None:
        # A GPU's sums differ in their last bits from run to run.
        self.losses.append(f"{values[0]:.5g}")
        if len(self.losses) < _PASSES:
            return
        self.group, rank, step = None, self.clues.process.rank, self.clues.step()
        do_batches_vary = len(set(map(repr, self.batches))) > 1
        is_telling = do_batches_vary if self.batches else self.is_loss_own
        if is_telling and len(set(self.losses)) > 1:
            alike = (self.members, self.batches, self.losses)
            self.clues.compare("same_data", step, self.place, alike, rank)
        # With dropout and a seed for each rank, the losses differ whatever the data.
        if do_batches_vary and self.is_random:
            alike_batches = (self.members, self.batches)
            self.clues.compare("same_data", step, self.place, alike_batches, self.randomness)

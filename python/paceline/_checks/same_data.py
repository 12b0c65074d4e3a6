"""Data-parallel ranks that train on the same batches.

Ranks may well read one batch and each take a part of it, and may well compute one loss from
different batches. So the batches, what the model gets of them, and the losses must all be alike.
"""

import sys
import zlib
from _thread import get_ident
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import torch

from .._hook.patching import until_closed
from .._hook.stacks import own_line
from .._state.tensors import to_bytes
from .clues import is_witness, members
from .tensors import local, spread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, List

    from .clues import Clues
    from .tensors import Reader

# By then a script has warmed up, and has compiled what it will.
_UPDATES_SKIPPED = 2
_PASSES, _UPDATES_AT_MOST, _READS_AT_MOST = 4, 16, 256
_VALUES, _ITEMS, _DEPTH = 256, 32, 4


def _tensors(thing: "Any", depth: int = 0) -> "Iterator[Any]":
    """It leaves out what it cannot read, which the loss then stands for."""
    if isinstance(thing, torch.Tensor):
        tensor = local(thing) if thing.layout == torch.strided and not thing.is_nested else None
        if tensor is not None and not tensor.is_quantized:
            yield tensor
    elif depth < _DEPTH and isinstance(thing, (Mapping, list, tuple)):
        for _, part in zip(range(_ITEMS), thing.values() if isinstance(thing, Mapping) else thing):
            yield from _tensors(part, depth + 1)


def _randomness() -> object:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [zlib.crc32(to_bytes(it.get_state())) for it in generators]


def _has_compiled() -> bool:
    """A compiled function would be compiled again if a module's call changed."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


class SameData:
    def __init__(self, clues: "Clues", reader: "Reader") -> None:
        self.clues, self.reader, self.patches = clues, reader, ExitStack()
        # From a data-parallel model's making until the clues are sent, and the end of that time.
        self.is_due = self.is_reading = False

    def begin(self, group: "Any") -> None:
        if not self.is_due and is_witness(group):
            self.is_due, self.members, self.updates = True, members(group), 0
            self.passes, self.reads, self.place = 0, 0, ""
            # The digests of each batch, and of what the model gets in each pass.
            self.batches: List[List[int]] = []
            self.inputs: List[List[int]] = [[]]
            self.losses: List[str] = []
            # How deep the calls of modules are, and whether the outermost has come to a layer.
            self.depth, self.has_layer = 0, False
            self.has_dropout = False

    def end(self) -> None:
        self.is_due = self.is_reading = False
        self.patches.close()

    def updated(self) -> None:
        if self.is_due:
            self.updates += 1
            if self.updates == _UPDATES_SKIPPED:
                self.is_reading = True
                if not _has_compiled():
                    until_closed(self.patches, torch.nn.Module, "__call__", self._call)
            elif self.updates > _UPDATES_AT_MOST:
                self.end()

    def _read(self, thing: object, digests: "List[int]") -> None:
        for tensor in _tensors(thing):
            self.reads += 1
            if self.reads < _READS_AT_MOST:
                values = spread(tensor, _VALUES)
                self.reader.read(values, lambda it: digests.append(zlib.crc32(repr(it).encode())))

    def _is_training(self) -> bool:
        return (
            self.is_reading and get_ident() == self.clues.steps.thread and torch.is_grad_enabled()
        )

    def batch(self, batch: object) -> None:
        if self._is_training():
            self.place = self.place or own_line()
            self.batches.append([])
            self._read(batch, self.batches[-1])

    def _call(
        self, call: "Callable[..., object]", module: "Any", *rest: object, **options: object
    ) -> object:
        """A model may split its input itself, so its first layer's counts too."""
        if not self._is_training():
            return call(module, *rest, **options)
        before = None
        with suppress(Exception):
            if not self.depth and next(module.parameters(), None) is not None:
                self._read([rest, options], self.inputs[-1])
                self.has_layer, before = False, _randomness()
            elif not self.has_layer and module._parameters:
                self.has_layer = True
                self._read(rest, self.inputs[-1])
        self.depth += 1
        try:
            return call(module, *rest, **options)
        finally:
            self.depth -= 1
            with suppress(Exception):
                self.has_dropout |= before is not None and before != _randomness()

    def loss(self, loss: "Any") -> None:
        self.passes, self.place = self.passes + 1, self.place or own_line()
        self.inputs.append([])
        if self.passes == _PASSES:
            self.is_reading = False
            self.patches.close()
        self.reader.read(loss, self._note)

    def _note(self, values: "List[Any]") -> None:
        # A GPU's sums differ in their last bits from run to run.
        self.losses.append(f"{values[0]:.5g}")
        if len(self.losses) < _PASSES:
            return
        self.end()
        batches_vary, inputs_vary = (
            len({*map(tuple, filter(None, it))}) > 1 for it in (self.batches, self.inputs)
        )
        data, step = (self.members, self.batches, self.inputs), self.clues.step()
        if batches_vary or inputs_vary:
            self.clues.compare(
                "same_data", step, self.place, (data, self.losses), self.clues.process.rank
            )
        # With dropout and a seed for each rank, the losses differ whatever the data.
        if inputs_vary and self.has_dropout:
            self.clues.compare("same_data", step, self.place, data, _randomness())

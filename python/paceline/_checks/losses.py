"""A loss that stays not finite. A gradient scaler gets over one now and then by skipping a step."""

import math
from functools import partial
from time import monotonic

from .._hook.stacks import own_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List

    from .._hook.steps import Steps
    from .tensors import Reader

_SECONDS_BETWEEN_GPU_READS = 0.25
# NaN counts once it has outlived so many steps. Any run counts after so many backward passes, for
# a scaler that skips every step.
_STEPS, _PASSES = 8, 128


class Losses:
    def __init__(self, steps: "Steps", reader: "Reader") -> None:
        self.steps, self.reader, self.next_read_at = steps, reader, 0.0
        # Of the present run of bad losses: its length, its first step, the steps made before it,
        # whether the last was NaN, and the script's line.
        self.length = self.first_step = self.made_before = 0
        self.is_nan, self.place, self.is_told = False, "", False

    def check(self, loss: "Any") -> None:
        if loss.is_cpu:
            value = loss.item()
            # That is NaN, and so true, for an infinity too.
            if value - value or self.length:
                self._note(self.steps.step_to_save() + 1, self.steps.made, [value])
        elif not self.is_told and (self.length or monotonic() >= self.next_read_at):
            self.next_read_at = monotonic() + _SECONDS_BETWEEN_GPU_READS
            step = self.steps.step_to_save() + 1
            self.reader.read(loss, partial(self._note, step, self.steps.made))

    def _note(self, step: int, made: int, values: "List[Any]") -> None:
        if math.isfinite(abs(values[0])):
            self.length, self.place = 0, ""
            return
        if not self.length:
            self.first_step, self.made_before, self.place = step, made, own_line()
        self.length, self.is_nan = self.length + 1, values[0] != values[0]
        if self.length >= _PASSES or (self.is_nan and made - self.made_before >= _STEPS):
            self._tell()

    def _tell(self) -> None:
        if not self.is_told:
            self.is_told = True
            self.steps.bad_loss(self.first_step)

    def finish(self) -> None:
        if self.length > 1 and self.is_nan and self.steps.made > self.made_before + 1:
            self._tell()

"""A loss that stays not finite. A gradient scaler gets over one now and then by skipping a step."""

import math
from functools import partial
from time import monotonic

from .._hook.stacks import own_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Tuple

    from .._hook.steps import Steps
    from .tensors import Reader

    Place = Tuple[str, ...]

_SECONDS_BETWEEN_GPU_READS = 0.25
# NaN counts once it has outlived so many steps. Any run counts after so many backward passes, for
# a scaler that skips every step. At the script's end, fewer do.
_STEPS, _PASSES, _LAST_STEPS, _LAST_PASSES = 8, 128, 2, 32


class _Run:
    """The bad losses that have come in a row from one place in the script."""

    def __init__(self, step: int, made: int) -> None:
        self.first_step, self.made_before = step, made
        self.length, self.is_nan, self.passes_since = 0, False, 0


class Losses:
    def __init__(self, steps: "Steps", reader: "Reader") -> None:
        self.steps, self.reader, self.next_read_at = steps, reader, 0.0
        self.runs: Dict[Place, _Run] = {}
        self.place, self.is_told = "", False

    def check(self, loss: "Any") -> None:
        if self.is_told:
            return
        if loss.is_cpu:
            value = loss.item()
            # That is NaN, and so true, for an infinity too.
            if not (value - value or self.runs):
                return
        elif not self.runs and monotonic() < self.next_read_at:
            return
        self.next_read_at, steps = monotonic() + _SECONDS_BETWEEN_GPU_READS, self.steps
        self.reader.read(
            loss, partial(self._note, own_lines(), steps.step_to_save() + 1, steps.made)
        )

    def _note(self, place: "Place", step: int, made: int, values: "List[Any]") -> None:
        for other, run in list(self.runs.items()):
            run.passes_since += 1
            if run.passes_since > _PASSES:
                del self.runs[other]
        if math.isfinite(abs(values[0])):
            self.runs.pop(place, None)
            return
        run = self.runs.setdefault(place, _Run(step, made))
        run.length, run.is_nan, run.passes_since = run.length + 1, values[0] != values[0], 0
        if run.length >= _PASSES or (run.is_nan and made - run.made_before >= _STEPS):
            self._tell(place, run)

    def _tell(self, place: "Place", run: _Run) -> None:
        if not self.is_told:
            self.is_told, self.place = True, place[0]
            self.steps.bad_loss(run.first_step)

    def finish(self) -> None:
        for place, run in self.runs.items():
            has_lasted = (
                self.steps.made - run.made_before >= _LAST_STEPS or run.length >= _LAST_PASSES
            )
            if run.is_nan and run.length > 1 and has_lasted:
                self._tell(place, run)

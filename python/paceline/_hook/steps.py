"""Counts the steps, and splits the time of each. It runs in every step, so it is brief."""

import math
from _thread import get_ident
from time import monotonic, time
from weakref import ref

from .page import private
from .protocol import Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Mapping, Optional

    from .gpu_clock import GpuClock

# Who counts. A trainer may drive an engine, and an engine drives optimizers.
OPTIMIZERS, ANNOTATION, ENGINE, TRAINER, NOBODY = range(5)
_SKIPPING_SECONDS = 0.5
_TIMINGS_KEPT = (Slot.GROUPS - Slot.TIMINGS) // 4


def _nobody() -> None:
    return None


class Steps:
    def __init__(self, open_page: "Callable[[], memoryview[float]]") -> None:
        self.open_page = open_page
        # Those of _checks, once there is an optimizer or a data-parallel model.
        self.checks: Any = None
        self.on_bad_loss: Callable[[int], None] = lambda _: None
        self.reset()

    def reset(self) -> None:
        """A forked child begins anew."""
        self.page, self.is_open = private(), False
        self.counter, self.thread = OPTIMIZERS, get_ident()
        self.made, self.number, self.ended_at = 0, 0.0, 0.0
        # In the present step: for other ranks, and for data.
        self.waited = self.loaded = 0.0
        # When its first batch came or its backward pass began, and when the last such pass ended.
        # These two are on a clock that leaves out both waits.
        self.work_began = self.work_ended = 0.0
        self.gpu: Optional[GpuClock] = None
        # The optimizers that have stepped in it, and the first of those.
        self.round: Dict[int, None] = {}
        self.leader: Callable[[], object] = _nobody
        # The same while it is alone in its round, as in most scripts. That spares the bookkeeping.
        self.sole_optimizer: Callable[[], object] = _nobody
        # What a plain script has shown of where it resumes.
        self.has_loaded, self.skips_since = False, 0.0
        # The step that the attempt resumes from, and whether a count of the script's own says so.
        self.start, self.is_start_certain = 0, False
        # Before a framework's own count took over.
        self.made_earlier = 0
        # At the last save, and whether a bad loss had been logged before a save that was finite.
        self.are_weights_finite, self.has_recovered = True, False
        self.weighed_at = 0.0
        self.after_step: Optional[Callable[[], None]] = None

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.page = self.open_page()

    def expect(self) -> None:
        self.open()
        self.page[Slot.EXPECTS_STEPS] = 1

    def is_expected(self) -> bool:
        return self.page[Slot.EXPECTS_STEPS] != 0

    def made_in_all(self) -> int:
        return self.made_earlier + self.made

    def date_of_step(self) -> int:
        """Of the last step, in nanoseconds since 1970. 0 before the first."""
        return self.made and int((time() - monotonic() + self.ended_at) * 1e9)

    def step_to_save(self) -> int:
        if not self.made:
            return self.start * self.has_loaded
        return int(self.number + self.start * self.page[Slot.IS_RELATIVE])

    def optimizer_stepped(self, optimizer: "Any") -> None:
        """Several optimizers make one step, so the next begins when one of them comes again."""
        if self.counter != OPTIMIZERS:
            return
        if id(optimizer) in self.round or self.leader() is None:
            self.round, self.leader = {}, ref(optimizer)
            self.stepped(self.number + 1 if self.made else self._first_number())
        self.round[id(optimizer)] = None
        self.sole_optimizer = self.leader if len(self.round) == 1 else _nobody

    def _first_number(self) -> float:
        self.expect()
        self.page[Slot.IS_RELATIVE] = self.has_loaded and not self.is_start_certain
        return 1 + self.start * self.is_start_certain

    def stepped(self, number: float) -> None:
        now, page = monotonic(), self.page
        if self.made:
            place, took = Slot.TIMINGS + 4 * ((self.made - 1) % _TIMINGS_KEPT), now - self.ended_at
            page[place], page[place + 1], page[place + 2] = took, took - self.waited, self.loaded
            after = self.work_ended and now - self.waited - self.loaded - self.work_ended
            page[place + 3] = self.work_began and self.work_began - self.ended_at + after
            if self.gpu is not None:
                self.gpu.stepped(page, self.made, took)
        else:
            page[Slot.FIRST_STEP], page[Slot.FIRST_STEP_AT], self.thread = number, now, get_ident()
        self.waited = self.loaded = self.work_began = self.work_ended = 0.0
        self.number = page[Slot.STEP] = number
        self.ended_at = page[Slot.STEP_AT] = now
        self.made = page[Slot.STEPS_MADE] = self.made + 1
        if self.after_step is not None:
            self.after_step()

    def hand_to(self, counter: int) -> None:
        """A framework's own count takes over, and what came before was no training."""
        self.expect()
        if counter > self.counter and self.page[Slot.TOTAL_STEPS] == 0:
            self.made_earlier += self.made
            self.made = self.page[Slot.STEPS_MADE] = self.page[Slot.IS_RELATIVE] = 0
        self.counter, self.sole_optimizer = max(self.counter, counter), _nobody

    def uncounted(
        self, call: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        before = self.counter, self.sole_optimizer
        self.counter, self.sole_optimizer = NOBODY, _nobody
        try:
            return call(*arguments, **options)
        finally:
            self.counter, self.sole_optimizer = before

    def hand_back(self) -> None:
        self.counter = OPTIMIZERS

    def set_total(self, total: float) -> None:
        self.page[Slot.TOTAL_STEPS] = total if 0 < total < math.inf else 0

    def evaluated(self, *_: object, **__: object) -> None:
        self.page[Slot.EVALUATED_AT] = monotonic()

    def note_skip(self) -> None:
        """A resume reads its way back to where it was. A first step's few batches show nothing."""
        self.skips_since = self.skips_since or monotonic()
        if monotonic() > self.skips_since + _SKIPPING_SECONDS:
            self.evaluated()

    def check_losses(self, logged: "Mapping[str, object]") -> None:
        for name, value in logged.items():
            if "loss" in name.lower() and isinstance(value, float) and not math.isfinite(value):
                self.bad_loss()

    def bad_loss(self, step: int = 0) -> None:
        if not self.page[Slot.BAD_LOSS_STEP]:
            self._set_bad_step(step or self.page[Slot.STEP])

    def _set_bad_step(self, step: float) -> None:
        self.on_bad_loss(max(1, int(step)))
        self.page[Slot.BAD_LOSS_STEP] = max(1, step)

    def note_weights(self, are_finite: bool, step: float) -> None:
        """The coordinator takes every save before BAD_LOSS_STEP to be finite."""
        known, self.weighed_at = self.page[Slot.BAD_LOSS_STEP], step
        if not are_finite and (self.has_recovered or not known):
            self._set_bad_step(step)
        self.are_weights_finite, self.has_recovered = are_finite, are_finite and known > 0

    def timing_waits(self, original: "Callable[..., object]") -> object:
        """For a function in which a rank waits for the others."""

        # pybind11 knows by this name, and by `self`, that it is no subclass's override.
        def wait(self: object, *arguments: object, **options: object) -> object:
            began, gpu = monotonic(), steps.gpu if get_ident() == steps.thread else None
            if gpu is not None:
                gpu.pause()
            result = original(self, *arguments, **options)
            if gpu is not None:
                gpu.resume()
            if get_ident() == steps.thread:
                steps.waited += monotonic() - began
            return result

        steps = self
        return wait

    def timing_loads(self, original: "Callable[[object], object]") -> object:
        def __next__(batches: "Any") -> object:
            began = monotonic()
            batch = original(batches)
            now = self.page[Slot.ACTIVE_AT] = monotonic()
            if get_ident() == self.thread:
                self.loaded += now - began
                self.work_began = self.work_began or now - self.waited - self.loaded
            checks = self.checks
            if checks is not None and (
                checks.same_data.is_reading
                or getattr(batches, "_num_yielded", 0) <= checks.last_batch
            ):
                checks.batch(batches, batch)
            if not self.made and (self.start or self.has_loaded):
                self.note_skip()
            return batch

        return __next__

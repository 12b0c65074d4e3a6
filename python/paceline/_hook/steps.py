"""Counts the steps, and splits the time of each. It runs in every step, so it is brief."""

import math
from _thread import get_ident
from time import monotonic, time
from weakref import ref

from . import page as at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Mapping, Optional

# Who counts. A trainer may drive an engine, and an engine drives optimizers.
OPTIMIZERS, ENGINE, TRAINER, NOBODY = range(4)


def _nobody() -> None:
    return None


class Steps:
    def __init__(
        self, open_page: "Callable[[], memoryview[float]]", tell_resume: "Callable[[int], None]"
    ) -> None:
        self.open_page, self.tell_resume = open_page, tell_resume
        self.reset()

    def reset(self) -> None:
        """A forked child begins anew."""
        self.page, self.is_open = at.private(), False
        self.counter, self.thread = OPTIMIZERS, get_ident()
        self.made, self.number, self.ended_at = 0, 0.0, 0.0
        # In the present step: for other ranks, and for data.
        self.waited = self.loaded = 0.0
        # The optimizers that have stepped in it, and the first of those.
        self.round: Dict[int, None] = {}
        self.leader: Callable[[], object] = _nobody
        # The same while it is alone in its round, as in most scripts. That spares the bookkeeping.
        self.sole_optimizer: Callable[[], object] = _nobody
        # What a plain script has shown of where it resumes.
        self.has_loaded = False
        self.loaded_step: Optional[int] = None
        # If so, it may have been told a step by another rank.
        self.has_broadcast = self.has_told_resume = False
        # Before a framework's own count took over.
        self.made_earlier = 0
        # By the calendar, as files are dated.
        self.began_at = time()
        self.after_step: Optional[Callable[[], None]] = None

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.page = self.open_page()

    def expect(self) -> None:
        self.open()
        self.page[at.EXPECTS_STEPS] = 1

    def is_expected(self) -> bool:
        return self.page[at.EXPECTS_STEPS] != 0

    def made_in_all(self) -> int:
        return self.made_earlier + self.made

    def step_to_save(self, given: int) -> int:
        """`given` is the step of the checkpoint that the attempt was given."""
        if not self.made:
            return self.loaded_step or given * self.has_loaded
        return int(self.number + given * self.page[at.IS_RELATIVE])

    def resumes(self, step: int) -> None:
        """Only where that is certain, as ranks that differ end the job."""
        if not self.has_told_resume:
            self.has_told_resume = True
            self.tell_resume(step)

    def optimizer_stepped(self, optimizer: "Any") -> None:
        """Several optimizers make one step, so the next begins when one of them comes again."""
        if self.counter != OPTIMIZERS:
            return
        if id(optimizer) in self.round or self.leader() is None:
            self.round, self.leader = {}, ref(optimizer)
            self.stepped(self.number + 1 if self.made else self._first_number(optimizer))
        self.round[id(optimizer)] = None
        self.sole_optimizer = self.leader if len(self.round) == 1 else _nobody

    def _first_number(self, optimizer: "Any") -> float:
        self.expect()
        # Adam and its kin count their steps, and a checkpoint restores that.
        counts = (state.get("step", 0) for state in optimizer.state.values())
        on_cpu = [
            it for it in counts if getattr(getattr(it, "device", None), "type", "cpu") == "cpu"
        ]
        own = int(max(on_cpu, default=0))
        if own > 1:
            self.resumes(own - 1)
            return own
        if self.loaded_step is not None:
            if not self.has_broadcast:
                self.resumes(self.loaded_step)
            return self.loaded_step + 1
        # Whatever step it has been told, Adam's own count shows that it is fresh.
        if not self.has_loaded and (own == 1 or not self.has_broadcast):
            self.resumes(0)
        self.page[at.IS_RELATIVE] = self.has_loaded
        return 1

    def stepped(self, number: float) -> None:
        now, page = monotonic(), self.page
        if self.made:
            place, took = at.TIMINGS + 3 * ((self.made - 1) % at.TIMINGS_KEPT), now - self.ended_at
            page[place], page[place + 1], page[place + 2] = took, took - self.waited, self.loaded
        else:
            page[at.FIRST_STEP], page[at.FIRST_STEP_AT], self.thread = number, now, get_ident()
            self.began_at = time() - 1
        self.waited = self.loaded = 0.0
        self.number = page[at.STEP] = number
        self.ended_at = page[at.STEP_AT] = now
        self.made = page[at.STEPS_MADE] = self.made + 1
        if self.after_step is not None:
            self.after_step()

    def hand_to(self, counter: int) -> None:
        """A framework's own count takes over, and what came before was no training."""
        self.expect()
        if counter > self.counter and self.page[at.TOTAL_STEPS] == 0:
            self.made_earlier += self.made
            self.made = self.page[at.STEPS_MADE] = self.page[at.IS_RELATIVE] = 0
        self.counter, self.sole_optimizer = max(self.counter, counter), _nobody

    def uncounted(self, call: "Callable[..., object]", *arguments: object) -> object:
        before = self.counter, self.sole_optimizer
        self.counter, self.sole_optimizer = NOBODY, _nobody
        try:
            return call(*arguments)
        finally:
            self.counter, self.sole_optimizer = before

    def hand_back(self) -> None:
        self.counter = OPTIMIZERS

    def set_total(self, total: float) -> None:
        self.page[at.TOTAL_STEPS] = total if 0 < total < math.inf else 0

    def evaluated(self, *_: object, **__: object) -> None:
        self.page[at.EVALUATED_AT] = monotonic()

    def check_losses(self, logged: "Mapping[str, object]") -> None:
        for name, value in logged.items():
            if "loss" in name.lower() and isinstance(value, float) and not math.isfinite(value):
                self.bad_loss()

    def bad_loss(self) -> None:
        self.page[at.BAD_LOSS_STEP] = self.page[at.BAD_LOSS_STEP] or max(1, self.page[at.STEP])

    def time_waits(self, owner: object, name: str) -> None:
        """For a function in which a rank waits for the others."""
        original = getattr(owner, name)

        # pybind11 knows by this name, and by `self`, that it is no subclass's override.
        def wait(self: object, *arguments: object, **options: object) -> object:
            began = monotonic()
            result = original(self, *arguments, **options)
            if get_ident() == steps.thread:
                steps.waited += monotonic() - began
            return result

        steps = self
        setattr(owner, name, wait)

    def time_loading(self, iterator: "Any") -> None:
        original = iterator.__next__

        def __next__(batches: object) -> object:
            began = monotonic()
            batch = original(batches)
            now = self.page[at.ACTIVE_AT] = monotonic()
            if get_ident() == self.thread:
                self.loaded += now - began
            return batch

        iterator.__next__ = __next__

"""Looks for a training that runs and is wrong. It sends clues, which findings.rs puts together.

An ordinary step only has its loss read. No check waits for a GPU or for another rank.
"""

import atexit

from .._hook.protocol import Feature
from .clues import Clues
from .drift import Drift
from .losses import Losses
from .orders import BATCHES_WATCHED, Orders
from .same_data import SameData
from .tensors import Reader, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List

    from .._hook.process import Process

# The optimizers are looked at in the first steps, and then in a few of each period. That is a
# prime, so that it does not keep step with a script's own.
_FIRST_STEPS, _PERIOD, _STEPS_LOOKED_AT = 16, 61, 2
_NEVER, _LOADERS = 1 << 62, 8


class Checks:
    def __init__(self, process: "Process") -> None:
        self.process, self.steps = process, process.steps
        clues, self.reader = Clues(process), Reader()
        self.losses, self.orders = Losses(self.steps, self.reader), Orders(clues)
        self.drift, self.same_data = Drift(clues, self.reader), SameData(clues, self.reader)
        self.steps.on_bad_loss = lambda step: clues.send("bad_loss", step, self.losses.place)
        # From how many steps on `updated` is due, and up to which batch of a pass `batch` is.
        self.due, self.last_batch, self.is_on = 0, BATCHES_WATCHED, True
        # The passes over loaders that have given a batch since the last backward pass.
        self.fed: List[Any] = []
        atexit.register(self.finish)

    def _give_up(self, error: Exception) -> None:
        self.due, self.last_batch, self.is_on = _NEVER, -1, False
        self.same_data.end()
        self.process.agent.give_up(Feature.CHECK_THE_TRAINING, error)

    def batch(self, batches: "Any", batch: object) -> None:
        try:
            found = self.orders.batch(batches)
            if found is not None and found not in self.fed:
                self.fed = [found, *self.fed[:_LOADERS]]
            self.same_data.batch(batch)
        except Exception as error:
            self._give_up(error)

    def backward(self, output: "Any") -> None:
        """As a backward pass from one number begins."""
        try:
            loss = local(output) if self.is_on else None
            if loss is None:
                return
            if self.reader.pending:
                self.reader.poll()
            self.losses.check(loss)
            while self.fed:
                self.orders.trained_on(self.fed.pop())
            if self.same_data.is_reading:
                self.same_data.loss(loss)
        except RuntimeError:
            # Some other tracer or transform of torch's forbids the read.
            pass
        except Exception as error:
            self._give_up(error)

    def updated(self, optimizer: "Any") -> None:
        try:
            if self.reader.pending and local(optimizer.param_groups[0]["params"][0]) is not None:
                self.reader.poll()
            self.drift.updated(optimizer)
            self.same_data.updated()
            made = self.steps.made
            is_busy = made < _FIRST_STEPS or self.drift.suspects or self.same_data.is_due
            if not is_busy and made % _PERIOD >= _STEPS_LOOKED_AT:
                self.due = made - made % _PERIOD + _PERIOD
        except Exception as error:
            self._give_up(error)

    def shares_data(self, group: "Any") -> None:
        """The members of this group are data-parallel."""
        if self.is_on:
            self.same_data.begin(group)
            self.due = 0

    def finish(self) -> None:
        """A short training ends before a check has lost its patience."""
        ending = self.process.ending
        self.same_data.end()
        if self.is_on and not (ending.has_raised or ending.is_hurried):
            try:
                self.drift.finish()
                self.losses.finish()
            except Exception as error:
                self._give_up(error)

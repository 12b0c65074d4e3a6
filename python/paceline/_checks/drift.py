"""A DDP model that steps with no reduction of its gradients.

That alone is no fault. The script may reduce them itself, and then the ranks' weights stay equal.
Or it may average the weights, as local SGD does, and then they change between two steps.
"""

from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary, ref

from .._hook.patching import uncompiled
from .._hook.stacks import own_line
from .clues import is_witness, members
from .tensors import local, spread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List, Optional

    from .clues import Clues
    from .tensors import Reader

# The steps within which the weights must be averaged. `no_sync` is more likely to be meant.
_PATIENCE, _PATIENCE_WITH_NO_SYNC = 128, 1024
_STEPS_COMPARED, _VALUES = 3, 64


class Probe:
    """One weight of a model, as one optimizer trains it."""

    def __init__(self, weight: "Any", identity: object) -> None:
        self.weight, self.identity = weight, identity
        # When the reducer last got each gradient. It begins with zeros.
        self.reductions: List[int] = []
        self.is_over = False
        # The rest is of the steps from the first that had no reduction.
        self.first_step, self.place, self.updates = 0, "", 0
        self.first_values: List[str] = []
        self.latest_values = ""
        # How often the weight has changed between two steps, and what it last became.
        self.changes, self.changed_to = 0, ""


class _Model:
    def __init__(self, model: "Any", weights: "List[Any]", identity: object) -> None:
        self.ddp, self.identity = ref(model), identity
        self.weights: List[Any] = [*map(ref, weights)]
        self.probes: WeakKeyDictionary[Any, Optional[Probe]] = WeakKeyDictionary()
        self.has_stepped = False

    def is_of_interest(self) -> bool:
        """A script may drop the wrapper by mistake before it trains, and rightly afterwards."""
        return self.ddp() is not None or (not self.has_stepped and self.weights[-1]() is not None)

    def probe(self, optimizer: "Any") -> "Optional[Probe]":
        """The last weight, as it is the nearest to the loss."""
        if optimizer not in self.probes:
            trained = {id(it) for group in optimizer.param_groups for it in group["params"]}
            own = [
                (at, it)
                for at, it in enumerate(self.weights)
                if id(it()) in trained and it().grad is not None
            ]
            self.probes[optimizer] = Probe(own[-1][1], (self.identity, own[-1][0])) if own else None
        return self.probes[optimizer]


class Drift:
    def __init__(self, clues: "Clues", reader: "Reader") -> None:
        self.clues, self.reader, self.count = clues, reader, 0
        self.models: List[_Model] = []
        self.suspects: List[Probe] = []

    def add(self, model: "Any", weights: "List[Any]") -> None:
        if is_witness(model.process_group):
            self.count += 1
            self.models.append(_Model(model, weights, (members(model.process_group), self.count)))

    def updated(self, optimizer: "Any") -> None:
        self.models = [it for it in self.models if it.is_of_interest()]
        for probe in [it for it in self.suspects if it.weight() is None]:
            self._close(probe)
        for model in self.models:
            found, ddp = model.probe(optimizer), model.ddp()
            if found and not found.is_over and local(found.weight()) is not None:
                model.has_stepped |= ddp is not None
                self._look(ddp, optimizer, found)

    def _look(self, ddp: "Any", optimizer: "Any", probe: Probe) -> None:
        if not probe.first_step:
            before, now = (
                probe.reductions,
                ddp.reducer.get_backward_stats() if ddp is not None else [],
            )
            probe.reductions = now
            if (any(now) and now != before) or probe.weight().grad is None:
                return
            probe.first_step, probe.place = max(1, self.clues.step() - 1), own_line()
            # It stays, as the optimizer may be going through its hooks when the watch ends.
            optimizer.register_step_pre_hook(uncompiled(lambda *_: self._check(probe)))
            self.suspects.append(probe)
        is_meant = ddp is not None and not (
            ddp.require_backward_grad_sync and ddp.require_forward_param_sync
        )
        patience = _PATIENCE_WITH_NO_SYNC if is_meant else _PATIENCE
        self.reader.read(spread(probe.weight(), _VALUES), partial(self._stepped, probe, patience))

    def _stepped(self, probe: Probe, patience: int, values: "List[Any]") -> None:
        probe.updates, probe.latest_values = probe.updates + 1, repr(values)
        if probe.updates <= _STEPS_COMPARED:
            probe.first_values.append(probe.latest_values)
        if probe.updates > patience or 0 < 4 * probe.changes < probe.updates:
            self._close(probe)

    def _check(self, probe: Probe) -> None:
        def compare(values: "List[Any]") -> None:
            if repr(values) != probe.latest_values:
                probe.changes, probe.changed_to = probe.changes + 1, repr(values)

        # Nothing may reach the script's optimizer.
        with suppress(Exception):
            if not probe.is_over and local(probe.weight()) is not None:
                self.reader.read(spread(probe.weight(), _VALUES), compare)

    def _close(self, probe: Probe) -> None:
        if probe.is_over:
            return
        probe.is_over = True
        self.suspects.remove(probe)
        # A change after nearly every step may be a clipping. An average would leave them equal.
        is_averaged = 0 < 4 * probe.changes < 3 * probe.updates
        if probe.updates > _STEPS_COMPARED and not is_averaged:
            alike = (probe.identity, probe.changes)
            unlike = probe.changed_to or probe.first_values
            self.clues.compare("unsynchronized", probe.first_step, probe.place, alike, unlike)

    def finish(self) -> None:
        for probe in list(self.suspects):
            # The script may have averaged the weights once, at its end.
            if getattr(probe.weight(), "is_cpu", False):
                self._check(probe)
            self._close(probe)

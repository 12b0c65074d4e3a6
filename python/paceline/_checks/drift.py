"""A DDP model that steps with no reduction of its gradients.

That alone is no fault. The script may reduce them itself, and then the ranks' weights stay equal.
Or it may average the weights, as local SGD does, and then they change between two steps.
"""

from functools import partial
from weakref import WeakKeyDictionary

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
        self.reductions: Optional[List[int]] = None
        self.is_over = False
        # The rest is of the steps from the first that had no reduction.
        self.first_step, self.place, self.updates = 0, "", 0
        self.first_values: List[str] = []
        self.latest_values = ""
        self.hook: Any = None


class Drift:
    def __init__(self, clues: "Clues", reader: "Reader") -> None:
        self.clues, self.reader, self.count = clues, reader, 0
        # Each one's identity, the weights that it reduces, and its probes by optimizer.
        self.models: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.suspects: List[Probe] = []

    def add(self, model: "Any", weights: "List[Any]") -> None:
        if is_witness(model.process_group):
            self.count += 1
            identity = (members(model.process_group), self.count)
            self.models[model] = (identity, weights, WeakKeyDictionary())

    def updated(self, optimizer: "Any") -> None:
        for model, (identity, weights, probes) in list(self.models.items()):
            if optimizer not in probes:
                probes[optimizer] = _probe(identity, weights, optimizer)
            probe = probes[optimizer]
            if probe and not probe.is_over and local(probe.weight) is not None:
                self._look(model, optimizer, probe)

    def _look(self, model: "Any", optimizer: "Any", probe: Probe) -> None:
        if probe.hook is None:
            before, now = probe.reductions, model.reducer.get_backward_stats()
            probe.reductions = now
            if (any(now) and now != before) or probe.weight.grad is None:
                return
            probe.first_step, probe.place = max(1, self.clues.step() - 1), own_line()
            probe.hook = optimizer.register_step_pre_hook(uncompiled(lambda *_: self._check(probe)))
            self.suspects.append(probe)
        is_meant = not (model.require_backward_grad_sync and model.require_forward_param_sync)
        patience = _PATIENCE_WITH_NO_SYNC if is_meant else _PATIENCE
        self.reader.read(spread(probe.weight, _VALUES), partial(self._stepped, probe, patience))

    def _stepped(self, probe: Probe, patience: int, values: "List[Any]") -> None:
        probe.updates, probe.latest_values = probe.updates + 1, repr(values)
        if probe.updates <= _STEPS_COMPARED:
            probe.first_values.append(probe.latest_values)
        if probe.updates > patience:
            self._close(probe, tells=True)

    def _check(self, probe: Probe) -> None:
        def compare(values: "List[Any]") -> None:
            if repr(values) != probe.latest_values:
                self._close(probe, tells=False)

        try:
            if not probe.is_over and local(probe.weight) is not None:
                self.reader.read(spread(probe.weight, _VALUES), compare)
        except Exception:
            # As when the script has freed the weight. Nothing may reach its optimizer.
            probe.is_over = True

    def _close(self, probe: Probe, tells: bool) -> None:
        if probe in self.suspects:
            self.suspects.remove(probe)
            if tells and not probe.is_over and probe.updates > _STEPS_COMPARED:
                self.clues.compare(
                    "unsynchronized",
                    probe.first_step,
                    probe.place,
                    probe.identity,
                    probe.first_values,
                )
            # Its hook stays, as the optimizer may be going through its hooks.
            probe.is_over, probe.weight = True, None

    def finish(self) -> None:
        for probe in list(self.suspects):
            # The script may have averaged the weights once, at its end.
            if probe.weight.is_cpu:
                self._check(probe)
            self._close(probe, tells=True)


def _probe(identity: object, weights: "List[Any]", optimizer: "Any") -> "Optional[Probe]":
    """The last, as it is the nearest to the loss."""
    trained = {id(it) for group in optimizer.param_groups for it in group["params"]}
    places = [at for at, it in enumerate(weights) if id(it) in trained and it.grad is not None]
    return Probe(weights[places[-1]], (identity, places[-1])) if places else None

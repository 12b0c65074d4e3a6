"""Whether a model's weights are finite. A logged loss comes too late to say that of a save."""

from _thread import get_ident

from .._hook.agent import has_snapshots
from .._hook.process import Process
from .._hook.steps import OPTIMIZERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable


def check(process: Process, weights: "Iterable[Any]", step: float) -> None:
    """Call it only at a save or after a load, which wait for the GPU and read every weight too."""
    try:
        from .._state.tensors import are_finite

        process.steps.note_weights(are_finite(weights), step)
    except Exception as error:
        process.agent.give_up("check that the weights are finite", error)


def check_trained(process: Process) -> None:
    """As a plain loop saves, if a rotation of ours could remove its last finite checkpoint."""
    steps = process.steps
    optimizer: Any = steps.leader() if steps.counter == OPTIMIZERS else None
    is_new = steps.weighed_at != steps.number and get_ident() == steps.thread
    if optimizer is not None and is_new and has_snapshots():
        check(process, (it for its in optimizer.param_groups for it in its["params"]), steps.number)

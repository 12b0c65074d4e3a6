"""Whether a model's weights are finite. A logged loss comes too late to say that of a save."""

import sys
from _thread import get_ident

from .._hook.agent import has_snapshots
from .._hook.process import Process
from .._hook.steps import OPTIMIZERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterable, List


def _own_share(weight: "Any") -> "Any":
    """What this rank has of it, or `None` if that cannot be read without harm."""
    torch, share = sys.modules["torch"], getattr(weight, "_local_tensor", weight)
    if getattr(weight, "ds_tensor", None) is not None:
        share = weight.ds_tensor
        # ZeRO 3 may leave the padding of a share uninitialized.
        if weight.ds_numel % max(1, share.numel()):
            return None
    is_plain = (
        type(share) in (torch.Tensor, torch.nn.Parameter)
        and share.layout == torch.strided
        and share.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        # On a TPU a read would compile a graph.
        and share.device.type in ("cpu", "cuda")
    )
    # FSDP frees a weight's memory and leaves its shape.
    return share.detach() if is_plain and share.numel() and share.data_ptr() else None


def _are_finite(weights: "Iterable[Any]") -> bool:
    torch = sys.modules["torch"]
    extremes: Dict[object, List[Any]] = {}
    for share in (_own_share(it) for it in weights if it.requires_grad):
        if share is not None:
            # Unlike `isfinite` it needs no memory, and unlike a sum it cannot overflow.
            extremes.setdefault((share.device, share.dtype), []).extend(torch.aminmax(share))
    return all(torch.stack(it).isfinite().all() for it in extremes.values())


def check(process: Process, weights: "Iterable[Any]", step: float) -> None:
    """Call it only at a save or after a load, which wait for the GPU and read every weight too."""
    try:
        process.steps.note_weights(_are_finite(weights), step)
    except Exception as error:
        process.agent.give_up("check that the weights are finite", error)


def check_trained(process: Process) -> None:
    """As a plain loop saves, if a rotation of ours could remove its last finite checkpoint."""
    steps = process.steps
    optimizer: Any = steps.leader() if steps.counter == OPTIMIZERS else None
    is_new = steps.weighed_at != steps.number and get_ident() == steps.thread
    if optimizer is not None and is_new and has_snapshots():
        check(process, (it for its in optimizer.param_groups for it in its["params"]), steps.number)

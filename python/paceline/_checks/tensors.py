"""Reads a few of a tensor's values, and never waits for a GPU."""

from collections import deque

import torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Deque, List, Tuple

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_traced, _transformed = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
)


def local(tensor: "Any") -> "Any":
    """This rank's part, or `None` if a read could be recorded, or could compile a graph."""
    if type(tensor) not in _PLAIN:
        tensor = getattr(tensor, "_local_tensor", None)
        if type(tensor) not in _PLAIN:
            return None
    if tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing()):
        return (
            None if _traced() or _transformed() or torch._is_functional_tensor(tensor) else tensor
        )
    return None


def spread(tensor: "Any", count: int) -> "Any":
    """Some values from all over it."""
    return tensor.detach().reshape(-1)[:: max(1, tensor.numel() // count) | 1]


class Reader:
    def __init__(self) -> None:
        self.pending: Deque[Tuple[Any, Any, Callable[[List[Any]], None]]] = deque()

    def read(self, tensor: "Any", then: "Callable[[List[Any]], None]") -> None:
        """From a GPU the values come later, in the order of the calls."""
        flat = tensor.detach().reshape(-1)
        if flat.is_cpu:
            return then(flat.tolist())
        copy = flat.to("cpu", non_blocking=True)
        self.pending.append((torch.cuda.current_stream(flat.device).record_event(), copy, then))

    def poll(self) -> None:
        while self.pending and self.pending[0][0].query():
            _, copy, then = self.pending.popleft()
            then(copy.tolist())

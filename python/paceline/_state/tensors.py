"""Tensors as bytes, without NumPy, and states as they were at one moment."""

import copyreg
import ctypes
import io
import pickle

import torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterable, List, Sequence

    from . import Parts

# A tensor up to this size is copied at each step. A larger one must stay as it is until the update.
SMALL_BYTES = 64 << 10


def size_of(tensor: "Any") -> int:
    return int(tensor.numel() * tensor.element_size())


def to_bytes(tensor: "Any") -> bytes:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), size_of(tensor))


def from_bytes(data: bytes, dtype: "Any" = torch.uint8, shape: "Sequence[int]" = (-1,)) -> "Any":
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def stored(parts: "Parts") -> "Dict[str, Any]":
    """In a form that `torch.load` takes with `weights_only`."""
    return {name: from_bytes(data) for name, data in parts.items()}


def unstored(tensors: "Dict[str, Any]") -> "Parts":
    return {name: to_bytes(tensor) for name, tensor in tensors.items()}


def versions(tensors: "Iterable[Any]") -> int:
    """It grows with each write in place that autograd can see."""
    return sum([it._version for it in tensors])


class Fingerprints:
    """On the CPU they also show a write through `.data`, by each tensor's first bytes."""

    def __init__(self, tensors: "Sequence[Any]") -> None:
        shares = (getattr(it, "_local_tensor", it) for it in tensors)
        self.tensors, self.shares = (
            tensors,
            [it for it in shares if it.is_cpu and it.is_contiguous()],
        )
        # Views of those bytes. One is taken at each step, so they last while no tensor moves.
        self.places: List[int] = []
        self.heads: List[Any] = []

    def take(self) -> object:
        places = [it.data_ptr() for it in self.shares]
        if places != self.places:
            self.places = places
            self.heads = [
                (ctypes.c_char * min(64, it.nbytes)).from_address(at)
                for it, at in zip(self.shares, places)
                if at and it.is_cpu and it.is_contiguous()
            ]
        return versions(self.tensors), b"".join(self.heads)


def are_finite(weights: "Iterable[Any]") -> bool:
    """Minus infinity passes, as masks are made of it. A training that diverges leaves NaN."""
    extremes: Dict[object, List[Any]] = {}
    for share in (_own_share(it) for it in weights if it.requires_grad):
        if share is not None:
            # Unlike `isfinite` it needs no memory, and unlike a sum it cannot overflow.
            extremes.setdefault((share.device, share.dtype), []).append(share.max())
    return all((torch.stack(it) < float("inf")).all() for it in extremes.values())


def _own_share(weight: "Any") -> "Any":
    """What this rank has of it, or `None` if that cannot be read without harm."""
    share = getattr(weight, "_local_tensor", weight)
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


def _small(data: bytes, dtype: str, shape: "Sequence[int]", device: str) -> "Any":
    return from_bytes(data, getattr(torch, dtype), shape).to(device)


def _large(_: int) -> None:
    """Only its name is used."""


class Frozen:
    """A copy of a state, but for its large tensors, which it only points to."""

    def __init__(self, state: object) -> None:
        self.large: List[Any] = []
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 4)
        own = dict.fromkeys([torch.Tensor, torch.nn.Parameter], self._reduce)
        pickler.dispatch_table = {**copyreg.dispatch_table, **own}
        pickler.dump(state)
        self.data, self.versions = file.getvalue(), versions(self.large)

    def _reduce(self, tensor: "Any") -> "Any":
        if size_of(tensor) > SMALL_BYTES or tensor.layout != torch.strided:
            self.large.append(tensor)
            return _large, (len(self.large) - 1,)
        kind = str(tensor.dtype).rpartition(".")[2]
        return _small, (to_bytes(tensor), kind, tuple(tensor.shape), tensor.device.type)

    def has_changed(self) -> bool:
        return versions(self.large) != self.versions

    def thaw(self) -> "Any":
        large = self.large

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> "Any":
                found = super().find_class(module, name)
                return large.__getitem__ if found is _large else found

        return Unpickler(io.BytesIO(self.data)).load()

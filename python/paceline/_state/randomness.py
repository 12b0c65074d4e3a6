"""The global random generators of Python, NumPy and PyTorch."""

import ctypes
import pickle
import random
import sys

import torch

from .tensors import from_bytes, to_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Tuple

    from . import Parts


# By library, the memory of its generator at the last capture, and the state that it then gave.
_captured: "Dict[str, Tuple[object, bytes]]" = {}
_HEAD_BYTES, _TWISTER_BYTES = object.__basicsize__, 624 * 4


def _memory(generator: object) -> bytes:
    return ctypes.string_at(
        id(generator) + _HEAD_BYTES, type(generator).__basicsize__ - _HEAD_BYTES
    )


def _cached(name: str, state: "Callable[[], object]", twister: object, rest: object) -> bytes:
    """A state takes long to get, and most steps leave it as it was. Its memory shows that."""
    memory = _memory(twister)
    known = _captured.get(name)
    # A generator that is too small for a Mersenne Twister may keep its state elsewhere.
    if known is None or known[0] != (memory, rest) or len(memory) < _TWISTER_BYTES:
        known = _captured[name] = ((memory, rest), pickle.dumps(state(), 4))
    return known[1]


def _numpy_state() -> object:
    name, keys, *rest = sys.modules["numpy.random"].get_state()
    return (name, keys.tobytes(), *rest)


def capture() -> "Parts":
    python: Any = getattr(random.getstate, "__self__", None)
    parts = {
        "python": _cached("python", random.getstate, python, getattr(python, "gauss_next", None)),
        "torch": to_bytes(torch.default_generator.get_state()),
    }
    if "numpy.random" in sys.modules:
        # The outer one has a normal deviate in store.
        outer = getattr(sys.modules["numpy.random"].get_state, "__self__", None)
        twister = getattr(outer, "_bit_generator", None)
        parts["numpy"] = _cached("numpy", _numpy_state, twister, _memory(outer))
    if torch.cuda.is_initialized():
        parts["cuda"] = to_bytes(torch.cuda.get_rng_state())
    return parts


def states(parts: "Parts") -> "Dict[str, Any]":
    """As each library gives its own."""
    found = {name: from_bytes(data) for name, data in parts.items() if name in ("torch", "cuda")}
    if "python" in parts:
        found["python"] = pickle.loads(parts["python"])
    if "numpy" in parts:
        import numpy

        name, keys, *rest = pickle.loads(parts["numpy"])
        found["numpy"] = (name, numpy.frombuffer(keys, numpy.uint32).copy(), *rest)
    return found


def restore(parts: "Parts") -> None:
    for name, state in states(parts).items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            sys.modules["numpy"].random.set_state(state)
        elif name == "torch":
            torch.set_rng_state(state)
        elif torch.cuda.is_available():
            torch.cuda.set_rng_state(state)

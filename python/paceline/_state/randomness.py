"""The global random generators of Python, NumPy and PyTorch."""

import pickle
import random
import sys

import torch

from .tensors import from_bytes, to_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

    from . import Parts


def capture() -> "Parts":
    parts = {
        "python": pickle.dumps(random.getstate(), 4),
        "torch": to_bytes(torch.default_generator.get_state()),
    }
    if "numpy.random" in sys.modules:
        name, keys, *rest = sys.modules["numpy.random"].get_state()
        parts["numpy"] = pickle.dumps((name, keys.tobytes(), *rest), 4)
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

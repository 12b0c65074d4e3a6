"""What tells one `fit` from another, so that it resumes only from a checkpoint of its own."""

import hashlib
import sys
from contextlib import suppress

from .state import optimizers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_VALUES, _MOST_ITEMS, _DEPTH = 1 << 24, 1 << 14, 4


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _of_array(array: "Any") -> object:
    """The same in any order of its rows. Of a large one it reads only some."""
    numpy = sys.modules["numpy"]
    shape = tuple(array.shape)
    # It may be on a disk, so it is thinned before it is read.
    rows = numpy.asarray(array[:: 1 + int(numpy.prod(shape)) // _MOST_VALUES] if shape else array)
    if rows.dtype.hasobject:
        return shape, digest(sorted(map(str, rows.flat)))
    values = numpy.ascontiguousarray(rows).reshape(-1)
    return shape, int(values.view(f"u{4 if values.itemsize % 4 == 0 else 1}").sum(dtype="u8"))


def of_data(data: "Any", depth: int = _DEPTH) -> object:
    """An object counts by the arrays and names that it holds. A generator cannot be told."""
    with suppress(Exception):
        if isinstance(data, (str, int, float)):
            return data
        if hasattr(data, "element_spec"):
            return int(data.fingerprint())
        if hasattr(data, "__array__"):
            return _of_array(data)
        if depth and isinstance(data, (list, tuple)):
            items = data[:: 1 + len(data) // _MOST_ITEMS]
            return len(data), digest(sorted(repr(of_data(it, depth - 1)) for it in items))
        if depth:
            parts = data if isinstance(data, dict) else vars(data)
            return [of_data(it, depth - 1) for name, it in parts.items() if str(name)[:1] != "_"]
    return type(data).__name__


def of_weights(model: "Any") -> str:
    return digest([_of_array(it) for it in model.get_weights()])


def of_script() -> str:
    with suppress(OSError, AttributeError), open(
        sys.modules["__main__"].__file__ or "", "rb"
    ) as file:
        return digest(file.read())
    return ""


def settings(thing: "Any", method: str = "get_config") -> object:
    # A subclass may have none to give.
    try:
        return _plain(getattr(thing, method)())
    except Exception:
        return type(thing).__name__


def of_training(model: "Any") -> object:
    """It may have no weights yet."""
    compiled = settings(model, "get_compile_config")
    return compiled, [settings(it) for it in (model, *optimizers(model))]


def _plain(value: object) -> object:
    """Without what differs from process to process: an address, or a lambda's code."""
    if isinstance(value, dict):
        return {
            key: _plain(it) for key, it in value.items() if key not in ("shared_object_id", "code")
        }
    if isinstance(value, (list, tuple)):
        return [_plain(it) for it in value]
    return value if isinstance(value, (str, int, float)) else None

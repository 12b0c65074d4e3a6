"""Lets DCP load from a folder that lacks the other machines' shards.

A rank needs little of those: what all ranks have alike, such as Adam's step, which only one writes.
"""

import dataclasses
import os
import sys
import tempfile
from contextlib import suppress

from .._hook.patching import with_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterable, List, Tuple

    # A file's name, an offset and a length.
    Piece = Tuple[str, int, int]

# Every rank gets all that is lent.
MOST_BYTES = 32 << 20


def replicated_bytes(state: "Any") -> int:
    """Of the tensors that other ranks may have too."""
    if isinstance(state, (dict, list, tuple)):
        return sum(map(replicated_bytes, state.values() if isinstance(state, dict) else state))
    if not isinstance(state, sys.modules["torch"].Tensor) or hasattr(state, "local_shards"):
        return 0
    if hasattr(state, "placements"):
        axes = zip(state.placements, state.device_mesh.shape)
        is_shared = any(it.is_replicate() and size > 1 for it, size in axes)
        return int(is_shared and state._local_tensor.nbytes)
    return int(state.numel() * state.element_size())


def _gathered(own: object, group: object) -> "List[Any]":
    dist = sys.modules["torch.distributed"]
    everyones = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, own, group)
    return everyones


def _read(folder: str, pieces: "Iterable[Piece]") -> "Dict[Piece, bytes]":
    found = {}
    for name, offset, length in pieces:
        with suppress(OSError), open(f"{folder}/{name}", "rb") as file:
            file.seek(offset)
            found[name, offset, length] = file.read(length)
    return found


def _borrow(folder: str, pieces: "Iterable[Piece]", group: object) -> "Dict[Piece, bytes]":
    """Those that are not in this rank's folder. All ranks of the group must call it."""
    names = set(os.listdir(folder))
    reports = _gathered((names, [it for it in pieces if it[0] not in names]), group)
    lenders = {name: rank for rank, (its, _) in enumerate(reports) for name in its}
    wanted = {it for _, lacking in reports for it in lacking}
    if sum(length for _, _, length in wanted) > MOST_BYTES:
        return {}
    rank = sys.modules["torch.distributed"].get_rank(group)
    lent = _gathered(_read(folder, (it for it in wanted if lenders.get(it[0]) == rank)), group)
    return {piece: content for its in lent for piece, content in its.items()}


def read_data(read: "Callable[[], object]", reader: "Any", plan: "Any", group: object) -> object:
    """What nobody lends raises as a missing file, and the next attempt has every shard."""
    places = {it.storage_index: reader.storage_data[it.storage_index] for it in plan.items}
    pieces = {index: (it.relative_path, it.offset, it.length) for index, it in places.items()}
    lent = _borrow(os.fspath(reader.path), pieces.values(), group)
    with tempfile.TemporaryFile() as file:
        # The reader joins it to its folder, which leaves an absolute path as it is.
        path = f"/proc/self/fd/{file.fileno()}"
        for index in [index for index, piece in pieces.items() if piece in lent]:
            places[index] = dataclasses.replace(
                places[index], relative_path=path, offset=file.tell()
            )
            file.write(lent[pieces[index]])
        file.flush()
        with with_value(reader, "storage_data", places):
            return read()

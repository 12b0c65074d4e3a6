"""What a training was set up with, so that a new run does not pass for its continuation."""

import json
import os
import sys
import zlib
from contextlib import suppress

import torch

from .._hook import peers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterable, List, Tuple

    Settings = Dict[str, Any]

# The rows that one rank puts into a step, as the script sets that.
BATCH = "the batch of each rank"
# These may differ by chance, as after a split with no seed.
CONTENT, BASE_MODEL, SEED = "the content of", "the base model", "the seed"
LENGTH = "the length of"
_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "betas", "eps")
_VALUES_SAMPLED = 256


def command() -> int:
    return zlib.crc32(os.fsencode("\0".join([os.getcwd(), *sys.argv])))


def plain(settings: "Settings") -> "Settings":
    """As they will be when they have been stored."""
    return dict(json.loads(json.dumps(settings, default=str)))


def rank_0s(settings: "Settings") -> "Settings":
    """Each rank may have its own share of the data, and all must judge alike."""
    return dict(json.loads(peers.rank_0s(peers.unique("settings"), json.dumps(plain(settings)))))


def of_optimizers(optimizers: "Iterable[Any]") -> "Settings":
    """Before a checkpoint is loaded into them."""
    found: Settings = {}
    groups = [(it, group) for it in optimizers for group in it.param_groups]
    for number, (optimizer, group) in enumerate(groups[:8]):
        which = f" of group {number}" if len(groups) > 1 else ""
        found[f"the optimizer{which}"] = type(optimizer).__name__
        values = {**group, "lr": group.get("initial_lr", group.get("lr"))}
        found.update({f"{it}{which}": values[it] for it in _HYPERPARAMETERS if it in values})
    return plain(found)


def of_data(dataset: object, name: str = "the data") -> "Settings":
    """It reads no row through the dataset's own code, which may open files or draw numbers."""
    found: Settings = {}
    with suppress(Exception):
        found[f"{LENGTH} {name}"] = len(dataset)  # type: ignore[arg-type]
    with suppress(Exception):
        found[f"{CONTENT} {name}"] = f"{zlib.crc32(repr(_sample(dataset, 6)).encode()):08x}"
    return found


def _sample(value: "Any", depth: int) -> object:
    if isinstance(value, (str, bytes, int, float, range)):
        return value[:200] if isinstance(value, (str, bytes)) else value
    if not depth:
        return None
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, torch.Tensor) or (library == "numpy" and hasattr(value, "flat")):
        size = value.numel() if isinstance(value, torch.Tensor) else value.size
        places = list(range(0, size, 1 + size // _VALUES_SAMPLED))
        places = torch.tensor(places, device=value.device) if torch.is_tensor(value) else places
        return value.take(places).tolist() if size else []
    if isinstance(value, (list, tuple)):
        # A list of files may come in any order.
        if value and all(isinstance(it, str) for it in value):
            return min(value), max(value)
        return [_sample(it, depth - 1) for it in value[:: 1 + len(value) // 5]]
    if isinstance(value, dict):
        return [_sample(it, depth - 1) for it, _ in zip(value.values(), range(32))]
    if library == "datasets" and hasattr(value, "num_rows"):
        table, step = value.data, 1 + value.data.num_rows // 5
        return _sample([table.slice(it, 1).to_pydict() for it in range(0, len(table), step)], depth)
    is_data = isinstance(value, torch.utils.data.Dataset) or hasattr(type(value), "__getitem__")
    return _sample(getattr(value, "__dict__", None), depth) if is_data else None


def differences(
    mark: "Settings", now: "Settings", world: int, is_extended: bool
) -> "Tuple[List[str], bool]":
    """From the checkpoint with that mark, and whether they are a reason not to go on from it."""
    before = mark.get("settings", {})
    names = [it for it in now if it in before and now[it] != before[it]]
    if world != mark["world"]:
        # A script may deal its data and its batch out among the ranks.
        keeps_batch = now.get(BATCH, 0) * world == mark.get("batch")
        names = [it for it in names if not it.startswith((CONTENT, LENGTH))]
        names = [it for it in names if not (it == BATCH and keeps_batch)]
    is_a_retry = not mark["is_finished"] and mark["command"] == command()
    may_be_chance = all(it.startswith((CONTENT, BASE_MODEL, SEED)) for it in names)

    def in_words(name: str) -> str:
        is_digest = name.startswith(CONTENT)
        return f"{name} differs" if is_digest else f"{name} was {before[name]} and is {now[name]}"

    return [in_words(it) for it in names], bool(names) and not (
        (is_a_retry or is_extended) and may_be_chance
    )

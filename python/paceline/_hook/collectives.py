"""This rank's process groups, and how far it has got in each. It only reads what torch records."""

import json
import math
import os
import sys
from functools import partial

from .gloo_log import gloo_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, List, Tuple

    Entry = Dict[str, Any]
    Dump = Callable[[bool, bool], bytes]

# The function that dumps each back end's flight recorder.
_RECORDERS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}
# From PyTorch 2.15, "nccl" means one of these, and gloo's function dumps them by name.
_NEW_NCCL = ("nccl2", "nccl-lazy")
# The first that is set holds. Before PyTorch 2.8 there was only the second.
_SIZES, _USUAL_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"), "2000"
_LATEST_KEPT = 8


def _native() -> "Any":
    return sys.modules["torch"]._C._distributed_c10d


def why_unrecorded(backend: str) -> str:
    if not hasattr(_native(), _RECORDERS[backend]):
        return f"this PyTorch keeps no records of {backend}'s collectives"
    name = next((it for it in _SIZES if os.environ.get(it)), "")
    return f"{name} is 0" if os.environ.get(name) == "0" else ""


def turn_recorder_on() -> None:
    """As it is by default from PyTorch 2.11. Call it before the first group is made."""
    version = tuple(int(it) for it in sys.modules["torch"].version.__version__.split(".")[:2])
    can_dump = any(hasattr(_native(), it) for it in _RECORDERS.values())
    if can_dump and version < (2, 11) and not any(it in os.environ for it in _SIZES):
        # Only native code reads it, so the script's `os.environ` stays as it is.
        os.putenv(_SIZES[version < (2, 8)], _USUAL_SIZE)


def _recorders(backend: str) -> "List[Dump]":
    if why_unrecorded(backend):
        return [gloo_log.dump] if backend == "gloo" else []
    native = _native()
    is_new = backend == "nccl" and hasattr(native, "FlightRecorderHook")
    named: List[Dump] = [
        partial(native._dump_fr_trace_json, backend=it) for it in _NEW_NCCL if is_new
    ]
    return [getattr(native, _RECORDERS[backend]), *named]


class Group:
    def __init__(self, world: int, name: str, ranks: "List[int]", backends: str) -> None:
        self.name, self.size = name, len(ranks)
        # The same in every member, and small enough for a float. The counter is the first one's.
        key = (world, int.from_bytes(name.encode(), "big"), *ranks)
        self.ids = {
            backend: hash((index, *key)) % 2**48
            for index, backend in enumerate(_RECORDERS)
            if backend in backends
        }
        self.entered = 0


class Collectives:
    def __init__(self) -> None:
        # A script may destroy its groups and form others of the same names.
        self.world = 0
        self.groups: Dict[str, Group] = {}
        # Each recorder's counters and records, as of the last dump.
        self.dumps: Dict[Tuple[str, int], Tuple[bytes, bytes, List[Entry]]] = {}

    def form_anew(self) -> None:
        self.world, self.groups, self.dumps = self.world + 1, {}, {}
        gloo_log.entries.clear()

    def count(self) -> "List[Group]":
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        groups = {}
        for torchs, name in list(world.pg_names.items()):
            try:
                group = self.groups.get(name) or Group(
                    self.world,
                    name,
                    list(world.pg_group_ranks[torchs]),
                    world.pg_backend_config[torchs],
                )
                if group.ids and group.size > 1:
                    groups[name] = group
                    group.entered = torchs._get_sequence_number_for_group()
            except (KeyError, RuntimeError):
                # It is being made or destroyed, or like nccl-lazy it has no counter.
                pass
        self.groups = groups
        return list(groups.values())

    def _records(self, backend: str) -> "List[Entry]":
        """Each group's are in one recorder, oldest first."""
        dumps = enumerate(_recorders(backend))
        return [it for index, dump in dumps for it in self._read(backend, index, dump)]

    def _read(self, backend: str, index: int, dump: "Dump") -> "List[Entry]":
        """A dump holds the GIL for 0.1 s, so it is made only if it may differ."""
        counters = dump(False, False)
        before, _, records = self.dumps.get((backend, index), (b"", b"", []))
        statuses = json.loads(counters).get("pg_status", {}).values()
        is_open = any(
            it["last_enqueued_collective"] != it["last_completed_collective"] for it in statuses
        )
        # A collective that ends out of turn leaves the counters as they were.
        if counters != before or is_open or any(map(_is_open, records)):
            whole = dump(True, False)
            records = json.loads(whole).get("entries", [])
            _mark_unusual(records)
            if backend == "nccl":
                _close_passed(records)
            self.dumps[backend, index] = (counters, whole, records)
        return records

    def describe(self, has_failed: bool) -> "Iterator[Dict[str, object]]":
        groups = self.count()
        records = {
            backend: self._records(backend) for backend in {b for it in groups for b in it.ids}
        }
        for group in groups:
            for index, (backend, identity) in enumerate(group.ids.items()):
                entries = [it for it in records[backend] if it["process_group"][0] == group.name]
                ours = [entry for entry in entries if not entry["is_p2p"]]
                # A back end that has counted and not recorded has a recorder that we cannot read.
                is_unused = bool(index) or not group.entered
                is_recorded = not why_unrecorded(backend) and bool(entries or is_unused)
                counted = 0 if index else group.entered
                last = entries[-1]["collective_seq_id"] if entries and is_recorded else counted
                entered = ours[-1]["collective_seq_id"] if ours and is_recorded else last
                chosen = ours[-_LATEST_KEPT:] if has_failed else [*filter(_is_open, ours)][:1]
                # An older gloo counts a send, and does not record it.
                has_sent = len(ours) < len(entries) or (not index and entered != group.entered)
                yield {
                    "id": identity,
                    "size": group.size,
                    "entered": entered,
                    "is_recorded": is_recorded,
                    "is_gloo": backend == "gloo",
                    "is_plain": not has_sent and not any("coalesced" in _name(it) for it in ours),
                    "is_exchanging": any(it["is_p2p"] and _is_open(it) for it in entries),
                    "open": [_collective(entry) for entry in chosen],
                }

    def raw(self) -> "Dict[str, bytes]":
        return {backend: whole for (backend, _), (_, whole, its) in self.dumps.items() if its}


def _is_open(entry: "Entry") -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _close_passed(entries: "List[Entry]") -> None:
    """NCCL never retires the parts of a coalesced operation, but only the whole that follows."""
    # By group: whether a later collective has ended, and whether a later whole has.
    ended: Dict[str, Tuple[bool, bool]] = {}
    for entry in reversed(entries):
        group, is_over = entry["process_group"][0], not _is_open(entry)
        collective, whole = ended.get(group, (False, False))
        # A group's collectives run in turn. Its sends and receives need not.
        entry["retired"] = is_over or whole or (collective and not entry["is_p2p"])
        whole = is_over if _name(entry) == "coalesced" else whole
        ended[group] = (collective or (is_over and not entry["is_p2p"]), whole)


def _name(entry: "Entry") -> str:
    return str(entry["profiling_name"]).split(":")[-1].strip("_")


def _size(entry: "Entry") -> str:
    elements = sum(map(math.prod, entry["input_sizes"]))
    return " ".join(f"{elements} {kind}" for kind in entry["input_dtypes"][:1])


def _mark_unusual(entries: "List[Entry]") -> None:
    """Of two ranks that disagree, the one to blame has left its routine, which spans its groups."""
    followers: Dict[object, List[object]] = {}
    before: object = None
    for entry in entries:
        this = (entry["process_group"][0], _name(entry), _size(entry))
        usual = followers.setdefault(before, [])
        entry["is_unusual"] = len(usual) > 1 and this not in usual
        usual.append(this)
        before = this


def _collective(entry: "Entry") -> "Dict[str, object]":
    return {
        "number": entry["collective_seq_id"],
        "name": _name(entry),
        "size": _size(entry),
        "is_unusual": entry["is_unusual"],
    }

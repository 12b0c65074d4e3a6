"""This rank's process groups, and how far it has got in each. It only reads what torch records."""

import json
import math
import sys

from .gloo_log import gloo_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

    Entry = Dict[str, Any]

# The function that dumps each back end's flight recorder.
_RECORDERS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}
_LATEST_KEPT = 8


def recorder(backend: str) -> "Optional[Callable[[bool, bool], bytes]]":
    return getattr(sys.modules["torch"]._C._distributed_c10d, _RECORDERS[backend], None)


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
        # Each back end's counters and records, as of the last dump.
        self.dumps: Dict[str, Tuple[bytes, bytes, List[Entry]]] = {}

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
                    group.entered = torchs._get_sequence_number_for_group()
                    groups[name] = group
            except (KeyError, RuntimeError):
                # It is being made or destroyed.
                pass
        self.groups = groups
        return list(groups.values())

    def _records(self, backend: str) -> "List[Entry]":
        """Oldest first. A dump holds the GIL for 0.1 s, so it is made only if it may differ."""
        dump = recorder(backend) or (gloo_log.dump if backend == "gloo" else None)
        if dump is None:
            return []
        counters = dump(False, False)
        before, _, records = self.dumps.get(backend, (b"", b"", []))
        statuses = json.loads(counters).get("pg_status", {}).values()
        is_open = any(
            it["last_enqueued_collective"] != it["last_completed_collective"] for it in statuses
        )
        # NCCL's dump asks about open collectives' events, as its own watchdog does all the time.
        if backend == "nccl" and not is_open:
            return []
        if counters != before or is_open:
            whole = dump(True, False)
            records = json.loads(whole).get("entries", [])
            _mark_unusual(records)
            self.dumps[backend] = (counters, whole, records)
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
                is_recorded = bool(recorder(backend) and (ours or backend == "nccl"))
                counted = 0 if index else group.entered
                entered = ours[-1]["collective_seq_id"] if ours and is_recorded else counted
                chosen = ours[-_LATEST_KEPT:] if has_failed else [*filter(_is_open, ours)][:1]
                # Gloo counts a send, and does not record it.
                has_sent = len(ours) < len(entries) or (not index and entered != group.entered)
                yield {
                    "id": identity,
                    "size": group.size,
                    "entered": entered,
                    "is_recorded": is_recorded,
                    "is_gloo": backend == "gloo",
                    "is_plain": not has_sent and not any("coalesced" in _name(it) for it in ours),
                    "open": [_collective(entry) for entry in chosen],
                }

    def raw(self) -> "Dict[str, bytes]":
        return {backend: whole for backend, (_, whole, _) in self.dumps.items()}


def _is_open(entry: "Entry") -> bool:
    return not entry["retired"] and entry["state"] != "completed"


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

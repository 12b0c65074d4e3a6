"""Stands in for gloo's flight recorder, which an older torch lacks.

It sees only the collectives that Python waits for, so it names an operation but proves nothing.
"""

import json
import sys
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Deque, Optional, Tuple

_KEPT = 2000


class GlooLog:
    def __init__(self) -> None:
        # torch.distributed.distributed_c10d, if the log is needed.
        self.c10d: Any = None
        # The group's name, the number in it, the operation, and its tensor's elements and type.
        self.entries: Deque[Tuple[str, int, str, int, object]] = deque(maxlen=_KEPT)
        self.is_waiting = False

    def logging_waits(self, c10d: "Any") -> object:
        self.c10d, original = c10d, c10d.Work.wait

        def wait(work: object, *arguments: object, **options: object) -> object:
            caller = sys._getframe(1)
            # Of torch's own functions that wait, only the collectives have this argument.
            if caller.f_globals is vars(c10d) and "async_op" in caller.f_code.co_varnames:
                given = caller.f_locals
                self.enter(given.get("group"), caller.f_code.co_name, given.get("tensor"))
            result = original(work, *arguments, **options)
            self.is_waiting = False
            return result

        return wait

    def enter(self, group: "Any", name: str, tensor: "Optional[Any]" = None) -> None:
        try:
            group, world = group or self.c10d._get_default_group(), self.c10d._world
            if world.pg_map[group][0] == "gloo":
                elements, kind = (0, None) if tensor is None else (tensor.numel(), tensor.dtype)
                number = group._get_sequence_number_for_group()
                self.entries.append((world.pg_names[group], number, name, elements, kind))
                self.is_waiting = True
        except Exception:
            pass

    def dump(self, with_entries: bool, _: bool) -> bytes:
        """In the recorder's format."""
        entries = self.entries.copy()
        if not with_entries:
            last = str(entries[-1]) if entries else ""
            return json.dumps({"last": last, "is_waiting": self.is_waiting}).encode()
        records = [
            {
                "process_group": [group],
                "collective_seq_id": number,
                "profiling_name": name,
                "input_sizes": [[elements]],
                "input_dtypes": [] if kind is None else [str(kind).rpartition(".")[2]],
                "is_p2p": False,
                "retired": not self.is_waiting or place < len(entries),
                "state": "scheduled",
            }
            for place, (group, number, name, elements, kind) in enumerate(entries, 1)
        ]
        return json.dumps({"entries": records}).encode()


gloo_log = GlooLog()

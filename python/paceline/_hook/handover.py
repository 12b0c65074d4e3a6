"""Each rank sends what only it knows to two savers, so that a fault does not take it along.

The savers are rank 0 and a rank of the next machine. A send never waits, and makes no collective.
"""

import json
import marshal
import os
import resource
import selectors
import socket
import struct
from contextlib import suppress

from . import peers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Optional, Tuple

    from .._state import Parts

# A rank's state in the backward pass after a step, and at a step's end. A saver's word that it
# saves alone. A rank's state once it has done what that step had due, such as an evaluation.
EARLY, FINAL, SAVING, SETTLED = range(4)
_HEAD, _GREETING = struct.Struct("<Iqb"), struct.Struct("<16sI")
# A rank is never further ahead of a saver than this.
_MESSAGES_KEPT = 6


class _Outgoing:
    def __init__(self, address: "List[Any]", rank: int) -> None:
        host, port, token = address
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self.socket = socket.socket(family)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.connect_ex(place)
        self.unsent = _GREETING.pack(bytes.fromhex(token), rank)
        self.known: Parts = {}

    def send(self, step: int, kind: int, parts: "Parts") -> None:
        """A saver that is behind misses a message, and then knows that it has."""
        if self._flush():
            changes = {it: parts.get(it) for it in {*parts, *self.known}}
            body = marshal.dumps(
                {it: new for it, new in changes.items() if new != self.known.get(it)}
            )
            self.known, self.unsent = parts, _HEAD.pack(len(body), step, kind) + body
            self._flush()

    def _flush(self) -> bool:
        if self.unsent:
            with suppress(OSError):
                self.unsent = self.unsent[self.socket.send(self.unsent, socket.MSG_NOSIGNAL) :]
        return not self.unsent


class _Incoming:
    def __init__(self) -> None:
        self.bytes, self.is_open = bytearray(), True
        self.rank: Optional[int] = None
        self.parts: Parts = {}
        self.messages: Dict[Tuple[int, int], Parts] = {}

    def parse(self) -> None:
        while len(self.bytes) >= _HEAD.size:
            length, step, kind = _HEAD.unpack_from(self.bytes)
            end = _HEAD.size + length
            if len(self.bytes) < end:
                return
            merged = {**self.parts, **marshal.loads(self.bytes[_HEAD.size : end])}
            del self.bytes[:end]
            self.parts = {name: data for name, data in merged.items() if data is not None}
            self.messages[step, kind] = self.parts
            if len(self.messages) > _MESSAGES_KEPT:
                del self.messages[next(iter(self.messages))]


class Handover:
    def __init__(self, name: str, is_wanted: bool) -> None:
        """All ranks make one with that name. Unless both savers want it, it does nothing."""
        self.rank, self.world = peers.rank(), peers.world()
        self.token, self.selector = os.urandom(16), selectors.DefaultSelector()
        self.ranks: Dict[int, _Incoming] = {}
        self.links: List[_Outgoing] = []
        self.listener: Optional[socket.socket] = None
        self.savers, self.is_on = [0], is_wanted
        if self.world > 1:
            here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            deputy = int(peers.of_rank(0, f"{name}/deputy", str(here if here < self.world else 1)))
            self.savers.append(deputy)
            own = json.dumps(self._listen() if is_wanted and self.rank in self.savers else None)
            addresses = [json.loads(peers.of_rank(it, f"{name}/{it}", own)) for it in self.savers]
            self.is_on = is_wanted and all(addresses)
            others = [it for saver, it in zip(self.savers, addresses) if saver != self.rank]
            # The savers will miss this rank, and say so.
            with suppress(OSError):
                self.links = [_Outgoing(it, self.rank) for it in others if self.is_on]

    def _listen(self) -> "Optional[List[object]]":
        with suppress(OSError, KeyError):
            # The script needs files too.
            if self.world > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
                return None
            leader = os.environ["MASTER_ADDR"]
            family, _, _, _, place = socket.getaddrinfo(leader, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                # That sends nothing. It shows our address on the route to rank 0.
                probe.connect(place)
                host = place[0] if self.rank == 0 else probe.getsockname()[0]
            self.listener = socket.socket(family)
            self.listener.setblocking(False)
            self.listener.bind((host, 0))
            self.listener.listen(self.world)
            self.selector.register(self.listener, selectors.EVENT_READ)
            return [host, self.listener.getsockname()[1], self.token.hex()]
        return None

    def send(self, step: int, kind: int, parts: "Parts") -> None:
        for link in self.links:
            link.send(step, kind, parts)

    def receive(self) -> None:
        """Takes in all that has come."""
        events = self.selector.select(0)
        while events:
            for key, _ in events:
                self._accept() if key.data is None else self._read(key.fileobj, key.data)
            events = self.selector.select(0)

    def _accept(self) -> None:
        if self.listener is not None:
            stream = self.listener.accept()[0]
            # Strangers must not use up the script's files.
            if len(self.selector.get_map()) > 2 * self.world:
                return stream.close()
            self.selector.register(stream, selectors.EVENT_READ, _Incoming())

    def _read(self, stream: "Any", incoming: _Incoming) -> None:
        try:
            data = stream.recv(1 << 18, socket.MSG_DONTWAIT)
        except OSError:
            data = b""
        incoming.bytes += data
        if incoming.rank is None and len(incoming.bytes) >= _GREETING.size:
            token, rank = _GREETING.unpack_from(incoming.bytes)
            del incoming.bytes[: _GREETING.size]
            if token == self.token:
                incoming.rank, self.ranks[rank] = rank, incoming
            else:
                data = b""
        if not data:
            incoming.is_open = False
            self._drop(stream)
        elif incoming.rank is not None:
            incoming.parse()
        if self.listener is not None and len(self.ranks) == self.world - 1:
            listener, self.listener = self.listener, None
            self._drop(listener)

    def _drop(self, stream: "Any") -> None:
        self.selector.unregister(stream)
        stream.close()

    def message(self, rank: int, step: int, kind: int) -> "Optional[Parts]":
        return self.ranks[rank].messages.get((step, kind)) if rank in self.ranks else None

    def is_connected(self, rank: int) -> bool:
        return rank in self.ranks and self.ranks[rank].is_open

    def close(self) -> None:
        for key in list(self.selector.get_map().values()):
            self._drop(key.fileobj)
        self.selector.close()
        while self.links:
            self.links.pop().socket.close()

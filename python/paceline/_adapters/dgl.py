"""DistDGL's loaders, samplers and servers."""

import _thread
import os
import time
from contextlib import suppress
from functools import partial

from .._hook import kept_memory
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Set

# DGL dials again only after this long, so a client waits no longer for the agents' word.
_RETRY_SECONDS = 3
# A client listens right after it has registered. A server that is too early dials again.
_CLIENT_SECONDS = 0.04
_FEATURE = "-kvdata-"


def loaders(patches: Patches, process: Process, module: "Any") -> None:
    loader = module.DistDataLoader
    patches.set(loader, "__next__", process.steps.timing_loads(loader.__next__))


def samplers(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module, "_init_rpc", lambda *_, **__: process.offer_workers_stack())


def _listens(port: int) -> bool:
    """To dial it would take a client's place."""
    with open("/proc/net/tcp") as sockets:
        return f":{port:04X} 00000000:0000 0A " in sockets.read()


def clients(patches: Patches, process: Process, module: "Any") -> None:
    def await_servers(*_: object, **__: object) -> None:
        if "PACELINE_HOOK_SERVERS" not in os.environ:
            return
        port, since, looks = int(os.environ["PACELINE_HOOK_SERVERS"]), 0.0, 0
        while not os.path.exists(f"{process.agent.folder}/attempt/all-serve"):
            # With an older coordinator, or a server without the hook, the word never comes.
            if since and time.monotonic() > since + _RETRY_SECONDS:
                return
            looks += 1
            since = since or (looks % 100 == 0 and _listens(port)) * time.monotonic()
            time.sleep(0.002)

    patches.before(module, "connect_to_server", await_servers)


class _Hurried:
    """The module `time`, for a server that gives its clients 3 s to listen."""

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)

    def sleep(self, seconds: float) -> None:
        time.sleep(_CLIENT_SECONDS if seconds == _RETRY_SECONDS else seconds)


def serving(patches: Patches, process: Process, module: "Any") -> None:
    def tell_once_listening(port: int) -> None:
        with suppress(Exception):
            while not _listens(port):
                time.sleep(0.002)
            process.agent.send(News.SERVES)

    def listening(*arguments: object, **options: object) -> None:
        if os.environ.get("DGL_ROLE") == "server":
            _thread.start_new_thread(
                tell_once_listening, (argument(arguments, options, 1, "port"),)
            )

    patches.before(module.rpc, "wait_for_senders", listening)
    patches.set(module, "time", _Hurried())


def stores(patches: Patches, _: Process, module: "Any") -> None:
    """A feature that may be written to is marked first, on the machine that has it."""
    marked: Set[str] = set()

    def writes(name: str) -> None:
        if name not in marked:
            kept_memory.mark_written(name + _FEATURE)
            marked.add(name)

    def named(*arguments: object, **options: object) -> None:
        writes(argument(arguments, options, 1, "name"))

    class Exposed(dict):  # type: ignore[type-arg]
        """Whoever has one of these tensors can write to it."""

        def __getitem__(self, name: str) -> object:
            writes(name)
            return super().__getitem__(name)

        def items(self) -> "Any":
            return {name: self[name] for name in self}.items()

        def values(self) -> "Any":
            return dict(self.items()).values()

        def get(self, name: str, default: object = None) -> object:
            return self[name] if name in self else default

    # Each client registers a handler, so every machine hears of it.
    for name in "push", "register_pull_handler", "register_push_handler":
        patches.before(module.KVClient, name, named)
    patches.before(module.PushRequest, "process_request", lambda it, *_, **__: writes(it.name))
    patches.set(module.KVClient, "data_store", property(lambda it: Exposed(it._data_store)))


def servers(patches: Patches, process: Process, module: "Any") -> None:
    loaded: Dict[str, Any] = {}

    def load(
        original: "Callable[..., object]", server: object, *rest: "Any", **options: "Any"
    ) -> object:
        server_id = argument(rest, options, 0, "server_id")
        servers = argument(rest, options, 2, "num_servers")
        config = argument(rest, options, 4, "part_config")
        loaded.update(memory=kept_memory.KeptMemory(server_id % servers), config=config)
        if process.environment is not None:
            from .._hook.keeper import stamps

            loaded.update(files=stamps(_files(config, server_id // servers)))
        return original(server, *rest, **options)

    def start(server: "Any", *_: object, **__: object) -> None:
        if "files" in loaded:
            from .._hook.keeper import Keeper

            reload = partial(_reload, module, server, loaded["config"])
            Keeper(process, loaded["memory"], loaded["files"], "DGL_", reload).fork()
        # What trainers make must be gone at the next attempt, however soon this one ends.
        patches.before(server, "init_data", made)

    def made(*arguments: object, **options: object) -> None:
        name = argument(arguments, options, 0, "name")
        process.agent.send(News.MADE, f"/dev/shm/{name}{_FEATURE}")

    patches.around(module.DistGraphServer, "__init__", load)
    patches.before(module.DistGraphServer, "start", start)


def _files(config: str, part: int) -> "List[str]":
    import json

    with open(config) as file:
        names = json.load(file)[f"part-{part}"].values()
    paths = [config, *(os.path.join(os.path.dirname(config), it) for it in names)]
    return [*map(os.path.abspath, paths)]


def _reload(module: "Any", server: "Any", config: str, written: "List[str]") -> None:
    """In place, as the tensors own their shared memory."""
    left = {it[: -len(_FEATURE)] for it in written}
    for is_node, start in (True, "node"), (False, "edge"):
        if any(it.startswith(start) for it in left):
            kinds = {"load_nodes": is_node, "load_edges": not is_node}
            features = module.load_partition_feats(config, server.part_id, **kinds)[not is_node]
            for key, tensor in features.items():
                kind, feature = key.split("/")
                kind = kind if is_node else module._etype_str_to_tuple(kind)
                name = str(module.HeteroDataName(is_node, kind, feature))
                if name in left:
                    server.data_store[name].copy_(tensor)
                    left.remove(name)
    if left:
        raise LookupError(f"{min(left)} is not in the partition's files")


PATCHES = {
    "dgl.distributed.dist_dataloader": loaders,
    "dgl.distributed.dist_context": samplers,
    "dgl.distributed.rpc_client": clients,
    "dgl.distributed.rpc_server": serving,
    "dgl.distributed.kvstore": stores,
    "dgl.distributed.dist_graph": servers,
}

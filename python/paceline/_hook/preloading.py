"""A parked interpreter's imports, and what they took for granted of the environment."""

import os
import select
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from . import import_log
from .import_log import COMMITTED, IMPORT, PATH, SET, is_installed
from .listings import open_files
from .patching import with_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, List, Optional, Set, Tuple

    from .import_log import Entry

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/vfio")
# Native libraries read such variables as they are loaded, which we cannot see.
_NATIVE = (
    *"OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ NUMEXPR_ ONEDNN_ DNNL_ ARROW_".split(),
    *"CUDA_ CUBLAS_ HIP_ NCCL_ TORCH_ PYTORCH_ ATEN_ TF_ XLA_".split(),
)
# Lightning takes its rank as it is imported, and is told the right one later.
_RANK_TAKERS = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")
# When others want the CPU, the imports take one part in this many.
_SHARE = 10
_STRETCH_SECONDS = 0.03


class Unfit(Exception):
    """With the reason, and the entry that has made this interpreter so."""


class _Pacer:
    """A finder that finds nothing, and rests between imports when they have had to wait for a CPU.

    A low priority would do the same, but an unprivileged process cannot raise its own again.
    """

    def __init__(self, orders: int) -> None:
        self.orders = select.poll()
        self.orders.register(orders, select.POLLIN)
        self.since = (time.monotonic(), time.process_time())

    def find_spec(self, *_: object, **__: object) -> None:
        elapsed, used = time.monotonic() - self.since[0], time.process_time() - self.since[1]
        if used >= _STRETCH_SECONDS:
            if elapsed > 1.2 * used:
                # An attempt's start ends the rest.
                self.orders.poll(max(0, 1000 * (_SHARE * used - elapsed)))
            self.since = (time.monotonic(), time.process_time())


def _put(name: str, value: "Optional[str]") -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _first_path() -> "List[str]":
    """What Python will put first on sys.path, where a module of the user's own would be found."""
    target = sys.argv[0]
    if getattr(sys.flags, "safe_path", False):
        return []
    if target in ("-m", "-c"):
        return [os.getcwd()]
    is_archive = os.path.isdir(target) or target.endswith((".zip", ".pyz"))
    return [os.path.abspath(target) if is_archive else os.path.dirname(os.path.realpath(target))]


def _is_an_installed_package(name: str) -> bool:
    spec = (
        find_spec(name) if name not in sys.modules else getattr(sys.modules[name], "__spec__", None)
    )
    if spec is None or not spec.has_location:
        places = list(getattr(spec, "submodule_search_locations", None) or [])
        return spec is not None and all(map(is_installed, places))
    return is_installed(spec.origin or "")


class Preloader:
    def __init__(self, command: "List[str]", log: str, modules: "List[str]", last: int) -> None:
        """With no `modules`, it imports the log's installed packages, up to the entry `last`."""
        self.log, self.offset, self.modules, self.last = log, 0, modules, last
        self.command, self.count = command, 0
        self.read: Set[str] = set()
        # What the script should set, in order, and how much of that before it is committed.
        self.changes: List[Tuple[str, Optional[str]]] = []
        self.due: Optional[int] = None
        # How many of those some import has come after.
        self.assumed = 0
        self.path: Optional[List[str]] = None
        self.guess: List[Entry] = []

    @contextmanager
    def noting_reads(self) -> "Iterator[None]":
        kind = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        # A copy of the whole environment, as for a subprocess, reads each once and depends on none.
        being_copied: Set[str] = set()

        def noting_get(environ: "os._Environ[str]", name: str) -> str:
            text, reader = os.fsdecode(name), sys._getframe(1)
            readers = {it.f_globals.get("__name__") for it in (reader, reader.f_back) if it}
            if text in being_copied:
                being_copied.remove(text)
            # Of its variable about saves, the hook keeps only the folder, which stays the same.
            elif readers.isdisjoint([__name__, *_RANK_TAKERS]) and text != "PACELINE_HOOK_SAVES":
                self.read.add(text)
            return get(environ, name)

        def noting_iterate(environ: "os._Environ[str]") -> "Iterator[str]":
            being_copied.update(map(os.fsdecode, iterate(environ)))
            return iterate(environ)

        with with_value(kind, "__getitem__", noting_get), with_value(
            kind, "__iter__", noting_iterate
        ):
            yield

    def _entries(self) -> "List[Entry]":
        is_first = self.count == 0
        entries, self.offset = import_log.read(self.log, self.offset)
        if is_first and not entries:
            folder = [*_first_path(), "."][0]
            module = self.command[-len(sys.argv)].replace(".", "/")
            script = f"{folder}/{module}.py" if sys.argv[0] == "-m" else sys.argv[0]
            entries = list(import_log.guess(script, folder, []))
            if any(it[0] == IMPORT and it[1].partition(".")[0] == "torch" for it in entries):
                # An optimizer imports it.
                entries.append((IMPORT, "torch._dynamo"))
            self.guess = entries
        if self.modules:
            entries = [
                it[:2] if it[0] == IMPORT else it
                for it in entries
                if it[0] != IMPORT or it[1] in self.modules
            ]
            entries += [(IMPORT, it) for it in self.modules]
        return entries

    def log_its_guess(self) -> None:
        """The script will not import those again, so a later interpreter would not hear of them."""
        guess, self.guess = self.guess, []
        if guess:
            with suppress(OSError):
                self.offset = import_log.append(self.log, guess)

    def catch_up(self, orders: int) -> None:
        """Imports what the log has gained, and leaves the script's own changes to the script."""
        entries = self._entries()
        if not entries:
            return
        pacer, path, before = _Pacer(orders), list(sys.path), dict(os.environ)
        sys.meta_path.insert(0, pacer)
        sys.path[:] = start = self.path or _first_path() + path
        for change in self.changes:
            _put(*change)
        try:
            with self.noting_reads():
                for entry in entries:
                    self.count += 1
                    self._follow(*entry)
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not pacer]
            # A library may have added folders of its own.
            added = [
                it for it in sys.path if it not in start and it not in path and is_installed(it)
            ]
            self.path, sys.path[:] = list(sys.path), path + added
            for name, _ in self.changes:
                _put(name, before.get(name))

    def _follow(self, kind: str, *values: "Any") -> None:
        if kind == PATH:
            sys.path[:] = values[0]
        elif kind == SET:
            self.changes.append((values[0], values[1]))
            _put(*self.changes[-1])
        elif kind == COMMITTED and self.due is None:
            self.due = len(self.changes)
        elif (
            kind == IMPORT
            and (values[0] not in sys.modules or values[1:])
            and self.count < self.last
        ):
            self._import(*values)

    def _import(self, name: str, *names: str) -> None:
        known = len(sys.modules)
        try:
            if self.modules or _is_an_installed_package(name.partition(".")[0]):
                __import__(name, fromlist=names)
        except BaseException as error:
            # Under auto the script meets the same error, or has met it, and knows what to do.
            if self.modules:
                raise Unfit(f"importing {name} raised {type(error).__name__}: {error}", 0) from None
        if len(sys.modules) == known:
            return
        self.assumed = len(self.changes)
        for device in (path for path in open_files() if path.startswith(_DEVICES)):
            raise Unfit(
                f"the modules open {device} as they are imported, and a parked process must not",
                self.count,
            )
        for module in [] if self.modules else list(sys.modules.values())[known:]:
            file = type(module) is type(sys) and vars(module).get("__file__")
            if (
                isinstance(file, str)
                and os.path.isfile(file)
                and not is_installed(file)
                and "/paceline/_" not in file
            ):
                raise Unfit(
                    f"{name} imports {file}, which is not an installed package's", self.count
                )

    def matters(self, name: str) -> bool:
        return name in self.read or name.startswith(_NATIVE)

    def expected_changes(self) -> "Set[Tuple[str, Optional[str]]]":
        """Those that the imports count on the script to make before it is committed."""
        due = self.assumed if self.due is None else min(self.due, self.assumed)
        return {it for it in self.changes[:due] if self.matters(it[0])}


def retake_ranks() -> None:
    for module in filter(None, map(sys.modules.get, _RANK_TAKERS)):
        module.rank_zero_only.rank = module._get_rank() or 0

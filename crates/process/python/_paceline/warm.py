"""Holds an interpreter back in its start-up, with some modules imported, until the next attempt.

It was started with the user's own command line. When `park` returns, Python goes on to run the
script as it always does, so nothing of a cold start has to be imitated.
"""

import importlib
import os
import select
import sys
import time

from .listings import open_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Dict, Iterator, List, MutableMapping, Optional, Set, Tuple

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/vfio")
_OOM_SCORE = "/proc/self/oom_score_adj"
# When others want the CPU, the imports take one part in this many.
_SHARE = 10
_STRETCH_SECONDS = 0.03
_STORE_PATIENCE_SECONDS = 1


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


class Parking:
    """From its making on, it notes which variables are read."""

    def __init__(self, order: str) -> None:
        orders, modules = order.split(" ")
        self.orders, self.modules = int(orders), modules.split(",")
        os.set_inheritable(self.orders, False)
        self.environment, self.folder = dict(os.environb), os.getcwd()
        self.read: Set[str] = set()
        self.stop_noting = self._note_reads()

    def _note_reads(self) -> "Callable[[], None]":
        kind = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        # A copy of the whole environment, as for a subprocess, reads each once and depends on none.
        being_copied: Set[str] = set()

        def noting_get(environ: "os._Environ[str]", name: str) -> str:
            text = os.fsdecode(name)
            if text in being_copied:
                being_copied.remove(text)
            else:
                self.read.add(text)
            return get(environ, name)

        def noting_iterate(environ: "os._Environ[str]") -> "Iterator[str]":
            being_copied.update(map(os.fsdecode, iterate(environ)))
            return iterate(environ)

        def replace(get: object, iterate: object) -> None:
            for name, method in [("__getitem__", get), ("__iter__", iterate)]:
                setattr(kind, name, method)

        replace(noting_get, noting_iterate)
        return lambda: replace(get, iterate)

    def park(self, tell: "Callable[[str, str], None]") -> None:
        """Returns only for the script to run, which must never happen outside an attempt."""
        try:
            oom_score = _swap_oom_score("1000")
            obstacle = self._import()
            tell("parked" if obstacle is None else "cold", obstacle or "")
            command, arguments, changes = self._await_attempt()
            _swap_oom_score(oom_score)
            os.chdir(self.folder)
            stale = sorted(self.read.intersection(map(os.fsdecode, changes)))
            if obstacle is None and not stale:
                _apply(changes, os.environb)
                sys.argv[1:] = arguments
                vars(sys).get("orig_argv", [])[1:] = command[1:]
                importlib.invalidate_caches()
                _hurry_torch_store()
                return
            if obstacle is None:
                tell(
                    "cold",
                    f"{stale[0]} has changed since it was read, when the modules were imported",
                )
            _apply(changes, self.environment)
            os.execvpe(command[0], command, self.environment)
        except BaseException as error:
            sys.stderr.write(f"Paceline's parked interpreter cannot go on: {error!r}\n")
            os._exit(1)

    def _import(self) -> "Optional[str]":
        """Gives the reason if this interpreter will not do."""
        if not hasattr(sys, "pycache_prefix"):
            return "it needs Python 3.8 or later"
        pacer, first = _Pacer(self.orders), _first_path()
        sys.meta_path.insert(0, pacer)
        sys.path[:0] = first
        try:
            for module in self.modules:
                importlib.import_module(module)
        except BaseException as error:
            return f"importing {module} raised {type(error).__name__}: {error}"
        finally:
            self.stop_noting()
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not pacer]
            # Python is about to add it itself.
            for entry in set(first).intersection(sys.path):
                sys.path.remove(entry)
        device = next((path for path in open_files() if path.startswith(_DEVICES)), None)
        return (
            device
            and f"the modules open {device} as they are imported, and a parked process must not"
        )

    def _await_attempt(self) -> "Tuple[List[str], List[str], Dict[bytes, Optional[bytes]]]":
        """The command, the script's arguments in it, and the variables that change."""
        with open(self.orders, "rb") as orders:
            words = orders.read().split(b"\0")[:-1]
        if not words:
            os._exit(0)
        length, first_argument = map(int, words[:2])
        command = [os.fsdecode(word) for word in words[2 : 2 + length]]
        changes = (word.partition(b"=") for word in words[2 + length :])
        return (
            command,
            command[first_argument:],
            {name: value if sign else None for name, sign, value in changes},
        )


def _apply(
    changes: "Dict[bytes, Optional[bytes]]", environment: "MutableMapping[bytes, bytes]"
) -> None:
    for name, value in changes.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value


def _hurry_torch_store() -> None:
    """A rank that dials the store before rank 0 listens would sleep for half a second."""
    rendezvous = getattr(sys.modules.get("torch.distributed.rendezvous"), "__dict__", {})
    create = rendezvous.get("_create_c10d_store")
    if create is None:
        return

    def create_once_listening(*arguments: object, **options: object) -> object:
        import socket

        deadline = time.monotonic() + _STORE_PATIENCE_SECONDS
        while len(arguments) > 2 and arguments[2] != 0 and time.monotonic() < deadline:
            try:
                address = (str(arguments[0]), int(str(arguments[1])))
                socket.create_connection(address, _STORE_PATIENCE_SECONDS).close()
                break
            except ConnectionRefusedError:
                time.sleep(0.005)
            except Exception:
                break
        return create(*arguments, **options)

    rendezvous["_create_c10d_store"] = create_once_listening


def _first_path() -> "List[str]":
    """What Python will put first on sys.path, where a module of the user's own would be found."""
    target = sys.argv[0]
    if getattr(sys.flags, "safe_path", False):
        return []
    if target in ("-m", "-c"):
        return [os.getcwd()]
    is_archive = os.path.isdir(target) or target.endswith((".zip", ".pyz"))
    return [os.path.abspath(target) if is_archive else os.path.dirname(os.path.realpath(target))]


def _swap_oom_score(score: "Optional[str]") -> "Optional[str]":
    """While it is parked, the kernel should kill it before any trainer."""
    try:
        with open(_OOM_SCORE, "r+") as file:
            before = file.read()
            file.seek(0)
            file.write(score or before)
        return before
    except OSError:
        return None

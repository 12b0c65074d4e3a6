"""Holds an interpreter back in its start-up, with some modules imported, until the next attempt.

It was started with the user's own command line. When `park` returns, Python goes on to run the
script as it always does, so nothing of a cold start has to be imitated.
"""

import importlib
import os
import select
import sys
import time

from . import forked_interpreter
from .preloading import Preloader, Unfit, retake_ranks
from .process import Process
from .protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, List, MutableMapping, NoReturn, Optional, Tuple

_OOM_SCORE = "/proc/self/oom_score_adj"
_STORE_PATIENCE_SECONDS = 1
_SECONDS_BETWEEN_LOOKS = 1


class Parking:
    def __init__(self, process: Process, order: str) -> None:
        orders, modules, *last = order.split(" ")
        self.process, self.agent, self.orders = process, process.agent, int(orders)
        os.set_inheritable(self.orders, False)
        self.environment, self.folder = dict(os.environb), os.getcwd()
        with open("/proc/self/cmdline", "rb") as file:
            self.command = [sys.executable, *map(os.fsdecode, file.read().split(b"\0")[1:-1])]
        log = os.path.join(self.agent.folder, os.environ["PACELINE_HOOK_IMPORTS"])
        self.preloader = Preloader(
            self.command,
            log,
            modules.split(",") if modules else [],
            int(last[0]) if last else sys.maxsize,
        )
        self.oom_score: Optional[str] = None
        self.is_auto, self.supervisor = not modules, os.getppid()

    def park(self) -> None:
        """Returns only for the script to run, which must never happen outside an attempt."""
        try:
            self.oom_score = _swap_oom_score("1000")
            while not self._await_turn():
                pass
            _swap_oom_score(self.oom_score)
        except BaseException as error:
            sys.stderr.write(f"Paceline's parked interpreter cannot go on: {error!r}\n")
            os._exit(1)

    def _await_turn(self) -> bool:
        """False in a forked copy, whose turn is yet to come."""
        obstacle = self._import()
        self.agent.send(News.PARKED if obstacle is None else News.COLD, obstacle or "")
        while self.is_auto and obstacle is None:
            if select.select([self.orders], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                break
            obstacle = self._import()
        command, arguments, changes = await_attempt(self.orders)
        os.chdir(self.folder)
        stale = sorted(self.preloader.read.intersection(map(os.fsdecode, changes)))
        self.preloader.log_its_guess()
        if self.is_auto and obstacle is None:
            self.process.ending.freeze_imports()
        # Behind uv, the environment may go when its first Python does.
        if obstacle is None and not stale and self.is_auto and command:
            orders = forked_interpreter.fork(self.agent, self.supervisor)
            if orders is not None:
                self._succeed(orders)
                return False
        apply_changes(changes, self.environment)
        self.command = command or self.command
        if obstacle is not None or stale:
            _swap_oom_score(self.oom_score)
            self._go_cold(
                None
                if obstacle
                else f"{stale[0]} has changed since it was read, when the modules were imported"
            )
        apply_changes(changes, os.environb)
        if command:
            sys.argv[1:] = arguments
            vars(sys).get("orig_argv", [])[1:] = command[1:]
        importlib.invalidate_caches()
        retake_ranks()
        _hurry_torch_store()
        return True

    def _succeed(self, orders: int) -> None:
        self.orders, self.process.ending.pid = orders, os.getpid()
        hook = f"{self.agent.tag} {os.environ['PACELINE_HOOK'].split(' ', 1)[1]}"
        os.environ["PACELINE_HOOK"], self.environment[b"PACELINE_HOOK"] = hook, os.fsencode(hook)

    def _import(self) -> "Optional[str]":
        """Gives the reason if this interpreter will not do."""
        if not hasattr(sys, "pycache_prefix"):
            return "it needs Python 3.8 or later"
        try:
            self.preloader.catch_up(self.orders)
            return None
        except Unfit as unfit:
            reason, entry = unfit.args
        if not self.is_auto:
            return str(reason)
        self.agent.send(News.WARNS, f"--warm auto leaves the later imports to the script: {reason}")
        os.set_inheritable(self.orders, True)
        _swap_oom_score(self.oom_score)
        order = os.fsencode(f"{self.orders}  {entry}")
        os.execve(self.command[0], self.command, {**self.environment, b"PACELINE_HOOK_PARK": order})

    def _go_cold(self, reason: "Optional[str]") -> "NoReturn":
        if reason is not None:
            self.agent.send(News.COLD, reason)
        os.chdir(self.folder)
        os.execvpe(self.command[0], self.command, self.environment)

    def check_the_script(self) -> None:
        """The imports had what the script set in another attempt, so it must set the same now."""
        log, preloader = self.process.import_log, self.preloader
        missing = preloader.expected_changes()

        def changing(name: str, value: "Optional[str]") -> None:
            missing.discard((name, value))
            if preloader.matters(name) and (name, value) not in preloader.changes:
                self._go_cold(
                    f"the script gives {name} a new value, which the imports did not have"
                )

        def committing() -> None:
            for name, value in sorted(missing, key=str):
                if os.environ.get(name) != value:
                    self._go_cold(
                        f"the modules were imported with {name} as the script no longer sets it"
                    )

        if log is not None:
            log.on_change, log.on_commit = changing, committing


def await_attempt(pipe: int) -> "Tuple[List[str], List[str], Dict[bytes, Optional[bytes]]]":
    """The command, the script's arguments in it, and the variables that change."""
    with open(pipe, "rb") as orders:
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


def apply_changes(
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

"""Holds back the SIGTERM that Slurm sends to every process, until SIGURG says that it is meant.

The agent's end is in supervisor/slurm.rs.
"""

import os
import signal
import time
from contextlib import suppress

from .patching import Patches, around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# At a time limit Slurm sends two, some milliseconds apart.
_REPEATED_WITHIN_SECONDS = 0.3


class _Once:
    """A script's handler of SIGTERM, which might take a second one for an order to hurry."""

    def __init__(self, handler: "Callable[..., object]", install: "Callable[..., object]") -> None:
        self.handler, self.install = handler, install

    def __call__(self, *arguments: object) -> object:
        with suppress(ValueError):
            current = self.install(signal.SIGTERM, signal.SIG_IGN)
            try:
                time.sleep(_REPEATED_WITHIN_SECONDS)
            finally:
                self.install(signal.SIGTERM, current)
        return self.handler(*arguments)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.handler

    def __hash__(self) -> int:
        return hash(self.handler)


def merge_repeats() -> None:
    def install(original: "Callable[..., object]", signalnum: int, handler: object) -> object:
        if signalnum == signal.SIGTERM and callable(handler) and not isinstance(handler, _Once):
            handler = _Once(handler, original)
        return original(signalnum, handler)

    around(signal, "signal", install)


class DeferredSigterm:
    """Only the main thread can begin or end one."""

    def __init__(self, then: "Any" = None) -> None:
        """`then` is the handler that takes over, in place of the one from before."""
        self.has_come = self.is_meant = False
        self.then = signal.getsignal(signal.SIGTERM) if then is None else then
        # Python cannot put back a handler that is not its own.
        if self.then is not None:
            signal.signal(signal.SIGURG, self._hear)
            signal.signal(signal.SIGTERM, self._hear)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.lift)

    def _hear(self, number: int, _: object) -> None:
        self.has_come |= number == signal.SIGTERM
        self.is_meant |= number == signal.SIGURG
        if self.has_come and self.is_meant:
            self.has_come = False
            self.lift()
            os.kill(os.getpid(), signal.SIGTERM)

    def lift(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._hear:
            signal.signal(signal.SIGTERM, self.then)


def loader_workers(patches: Patches, handling: "Any") -> None:
    """A worker that died would make its rank raise, in the midst of its save."""
    from multiprocessing.popen_fork import Popen

    def mean_it(worker: "Any") -> None:
        if worker.returncode is None:
            os.kill(worker.pid, signal.SIGURG)

    def defer(*_: object, **__: object) -> None:
        # As in PyTorch's own handler, so that its parent does not raise.
        DeferredSigterm(then=lambda *_: os._exit(0))

    patches.before(Popen, "terminate", mean_it)
    patches.after(handling, "_set_worker_signal_handlers", defer)

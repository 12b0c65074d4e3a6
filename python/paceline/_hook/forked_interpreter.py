"""A copy of a parked interpreter, made as that begins to run, so no import is done again."""

import os
import select
import signal
import sys
import time

from .agent import Agent
from .protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

_PATIENCE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


def fork(agent: Agent, supervisor: int, is_loaded: bool = False) -> "Optional[int]":
    """Returns twice. The copy gets the pipe for its orders, once the agent has adopted it.

    `is_loaded`: the script has begun, and has loaded what it serves.
    """
    original = os.getpid()
    try:
        between = os.fork()
    except OSError:
        return None
    if between:
        os.waitpid(between, 0)
        return None
    try:
        # A copy would lack any other thread. Those that can be spared have ended for the fork.
        if len(os.listdir(f"/proc/{original}/task")) == 1 and os.fork() == 0:
            return _await_adoption(agent, supervisor, is_loaded)
    except BaseException:
        pass
    os._exit(0)


def _await_adoption(agent: Agent, supervisor: int, is_loaded: bool) -> int:
    import ctypes

    os.setsid()
    # What the imports printed is the original's to write.
    for number, stream in [(1, sys.stdout), (2, sys.stderr)]:
        unread, written = os.pipe()
        os.dup2(written, number)
        stream.flush()
        os.set_blocking(unread, False)
        while select.select([unread], [], [], 0)[0]:
            os.read(unread, 1 << 16)
        os.close(unread)
        os.close(written)
    orders, held_open = os.pipe()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while os.getppid() != supervisor and time.monotonic() < deadline:
        time.sleep(0.001)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    agent.pid = os.getpid()
    agent.send(f"{News.SUCCEEDS} {orders} {is_loaded:d}")
    if not select.select([orders], [], [], _PATIENCE_SECONDS)[0]:
        raise TimeoutError
    agent.tag = str(int.from_bytes(os.read(orders, 8), "big"))
    os.close(held_open)
    if not is_loaded:
        _seed_anew()
    return orders


def _seed_anew() -> None:
    """They were seeded at random as they were imported. Python sees to its own generator."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()

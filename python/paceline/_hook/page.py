"""Numbers that the agent reads from shared memory, whatever this process is doing.

The other end is in training/page.rs.
"""

import mmap
import os

from .agent import Agent
from .protocol import News, Slot

_BYTES = 8192


def private() -> "memoryview[float]":
    """For a process that the agent does not watch."""
    return memoryview(bytearray(_BYTES)).cast("d")


def shared(agent: Agent) -> "memoryview[float]":
    """It is not on a disk, where a write to a mapped page can block. The agent removes its name."""
    name = f"paceline-page-{os.urandom(8).hex()}"
    file = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # A page that is first touched on a full /dev/shm would be a SIGBUS.
        os.posix_fallocate(file, 0, _BYTES)
        page = memoryview(mmap.mmap(file, _BYTES)).cast("d")
    except OSError:
        os.remove(f"/dev/shm/{name}")
        raise
    finally:
        os.close(file)
    page[Slot.RANK] = -1
    agent.send(f"{News.PAGE} {os.getpid()}", name)
    return page

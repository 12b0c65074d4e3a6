"""Numbers that the agent reads from shared memory, whatever this process is doing.

The other end is in training/page.rs, which has the same layout.
"""

import mmap
import os

from .agent import Agent

(
    REQUEST,
    RANK,
    EXPECTS_STEPS,
    IS_RELATIVE,
    IS_ON_GPU,
    IS_FINAL,
    STEPS_MADE,
    FIRST_STEP,
    STEP,
    TOTAL_STEPS,
    BAD_LOSS_STEP,
    FIRST_STEP_AT,
    STEP_AT,
    EVALUATED_AT,
    ACTIVE_AT,
    GROUP_COUNT,
    # The agent writes these four.
    CALL,
    PURPOSE,
    DECISION,
    IS_RELEASED,
    LISTENS_AMONG,
    BOUNDARY,
    LACKS_ROOM,
    SETTLED,
    SETTLED_STEP,
    SAVE_SECONDS,
    IS_SAVE_MEASURED,
    SAVED_AT,
    TIMINGS,
) = range(29)
# Each has a step's time, the rank's own part of that, and its wait for data.
TIMINGS_KEPT = 64
# Each has a group's id, its size, and how many collectives this rank has entered.
GROUPS, GROUPS_KEPT = TIMINGS + 3 * TIMINGS_KEPT, 96

_BYTES = 4096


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
    page[RANK] = -1
    agent.send(f"page {os.getpid()}", name)
    return page

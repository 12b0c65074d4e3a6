"""A rank ends, and the others' errors follow. The first cause must be named."""

import re
import signal

from job import expect, expect_equal, expect_words

from .case import case
from .hangs import troubled


@case()
def rank_killed(run):
    cause = run.start("ddp.py --trouble kill").fails("killed", 1)
    expect_equal("the signal", cause["signal"], signal.SIGKILL)


@case()
def rank_raises(run):
    cause = run.start("ddp.py --trouble raise").fails("exception", 1)
    expect_words("the cause", cause["summary"], "ValueError: a bad batch")


@case(is_long=True)
def watchdog(run):
    """Rank 0 is the one that dies, of waiting for rank 1."""
    # The agent looks at the ranks after 15 s, or later if the job has paused before.
    seconds = 45 if run.has_gpu else 35
    job = troubled(run, f"ddp.py --trouble sleep --timeout {seconds}", "--restart-grace 2s")
    expect_words("the cause", job.fails("hang", 1)["summary"], "in oversleep")
    said = re.search(r"^\[trainer 0\].*(timed out|timeout)", job.log(), re.I | re.M)
    expect(said, "rank 0 did not time out")

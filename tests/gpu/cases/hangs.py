"""Rank 1 stops in one way or another, and the others wait. It alone must be blamed."""

import time

from job import expect, expect_cause, expect_equal, expect_words

from .case import case

# The limit is 35 s, and the agent inspects the ranks twice. NCCL would wait for ten minutes.
AUTO_SECONDS = 100


def limit(run):
    """Far longer than a step takes on a busy machine. Warnings at the start are no progress."""
    seconds = 20 if run.has_gpu else 10
    return f"--hang-timeout {seconds}s --progress-pattern ^never --restart-grace 2s"


def troubled(run, program, options, **more):
    job = run.start(program, options, **more)
    job.hears("troubled")
    run.only_waits()
    return job


def expect_blame(run, program, words, **more):
    cause = troubled(run, program, limit(run), **more).fails("hang", 1)
    expect_words("the cause", cause["summary"], words)


@case(is_long=True)
def stall_before_collective(run):
    job = troubled(run, "ddp.py --trouble sleep", "")
    status = job.status_when("a stall", lambda it: it["stall"])
    words = "rank 0 waits in all_reduce", "rank 1 (machine 0) has not entered it", "in oversleep"
    expect_words("the stall", expect_cause(status["stall"], "hang", 1)["summary"], *words)
    stacks = job.until("an answer to `agent stacks`", lambda: job.ask("stacks"))
    expect_words("`agent stacks`", stacks.splitlines()[0], *words)
    expect_equal("the phase after a mere stall", status["phase"], "running")


@case(is_long=True)
def hang_in_loader(run):
    expect_blame(run, "ddp.py --trouble loader", "in read_row")


@case(is_long=True)
def hang_in_backward(run):
    expect_blame(run, "ddp.py --trouble backward", "in oversleep")


@case(is_long=True)
def hang_by_sigstop(run):
    expect_blame(run, "ddp.py --trouble stop", "stopped by a signal")


@case(is_long=True)
def hang_in_pipeline(run):
    expect_blame(run, "pipeline.py", "in oversleep", ranks=3)


@case(needs_gpu=True, is_long=True)
def stuck_kernel(run):
    job = troubled(run, "ddp.py --trouble kernel", "--hang-timeout auto --restart-grace 2s")
    began = time.monotonic()

    def is_over():
        took = time.monotonic() - began
        expect(took < AUTO_SECONDS, f"`auto` has not ended the job after {took:.0f}s")
        return job.agent.poll() is not None

    job.until("the job's end", is_over)
    cause = job.report()["verdict"]["cause"]
    if cause["rank"] is None:
        # Both hosts have queued the all-reduce, so the records need not tell the ranks apart.
        expect_words("the cause", job.fails("hang", None)["summary"], "GPU", "stuck")
    else:
        job.fails("hang", 1)


@case(is_long=True)
def deadlock(run):
    # Only on gloo does the agent end a deadlock with no flag.
    job = troubled(run, "ddp.py --trouble deadlock", limit(run) if run.has_gpu else "")
    summary = job.fails("hang", 1)["summary"]
    expect_words("the cause", summary, " in broadcast ", " in reduce ")
    if not run.has_gpu:
        expect_words("the cause", summary, "deadlock: ")

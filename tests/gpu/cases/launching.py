"""Starting the ranks, cold and warm, and counting their steps."""

from job import expect, expect_cause, expect_equal

from .case import case


def pids(status, state):
    processes = status["machines"][0]["processes"]
    return {it["rank"]: it["pid"] for it in processes if it["state"] == state}


@case()
def launch(run):
    job = run.start("ddp.py --steps 5", ranks=3)
    job.succeeds()
    results = job.results()
    gpus = len(run.machine.facts["gpus"])
    devices = [f"cuda:{rank % gpus}" if gpus else "cpu" for rank in range(3)]
    expect_equal("the devices", [it["device"] for it in results], devices)
    expect_equal("the back ends", {it["backend"] for it in results}, {run.machine.backend})
    expect_equal("the sums of the ranks' numbers", [it["sum"] for it in results], [3, 3, 3])
    expect_equal("the number of different weights", len({it["weights"] for it in results}), 1)


@case()
def steps(run):
    job = run.start("ddp.py --steps 20 --accumulation 3 --hold")
    job.hears("holding")
    status = job.status_at(20)
    expect_equal("the status's step", status["step"], 20)
    expect(status["step_seconds"], "the status has no time for a step")
    job.tell("go-on")
    report = job.succeeds()
    attempt = report["attempts"][0]
    expect_equal("the first and the last step", (attempt["first_step"], report["step"]), (1, 20))
    expect_equal("the steps redone", report["steps_redone"], 0)


@case(is_long=True)
def warm_restart(run):
    job = run.start("warm.py --steps 15 --hold --trouble kill_at_end", "--warm auto", restarts=1)
    status = job.status_when("both ranks were parked", lambda it: len(pids(it, "parked")) == 2)
    job.tell("go-on")
    expect_cause(job.succeeds(restarts=1)["attempts"][0]["cause"], "killed", 1)
    ran = {rank: it["pid"] for rank, it in enumerate(job.results())}
    expect_equal("the processes of the second attempt", ran, pids(status, "parked"))
    job.expect_logged("attempt 0 began cold", "attempt 1 began with torch imported")
    job.expect_not_logged("attempt 1 began cold", "starts cold")

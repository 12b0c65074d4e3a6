"""Naming a slow device, and reading the real nvidia-smi."""

from job import expect, expect_equal

from .case import case

# Enough to name a slow rank, so silence about identical ranks means something.
STEPS = 600


@case(is_alone=True)
def slow_device(run):
    job = run.start(f"ddp.py --steps {STEPS} --work --trouble slow")
    named = job.status_when("a straggler was named", lambda it: it["stragglers"])["stragglers"]
    found = [(it["rank"], it["bottleneck"]) for it in named]
    expect_equal("the stragglers", found, [(1, "compute")])


@case(is_alone=True)
def no_straggler(run):
    job = run.start(f"ddp.py --steps {STEPS} --work --hold")

    def is_done(status):
        expect_equal("the stragglers", status["stragglers"], [])
        return status["step"] == STEPS

    job.status_when("the last step", is_done)
    job.tell("go-on")
    job.succeeds()
    job.expect_not_logged("straggler")


@case(needs_gpu=True, needs=("nvidia-smi",))
def nvidia_smi(run):
    job = run.start("ddp.py --steps 1000000 --work")
    job.status_at(1)

    def is_seen_working(status):
        machine = status["machines"][0]
        faults = [it["text"] for it in machine["concerns"] if it["kind"] == "gpu"]
        expect_equal("the GPUs' faults", faults, [])
        expect_equal("why the machine is set aside", machine["set_aside"], None)
        # A reading may be from before the ranks began.
        return any(it["utilization_percent"] and it["memory_used_bytes"] for it in machine["gpus"])

    status = job.status_when("the status showed a busy GPU", is_seen_working)
    gpus = status["machines"][0]["gpus"]
    expect_equal("the number of GPUs", len(gpus), len(run.machine.facts["gpus"]))
    # CUDA leaves out the memory that the driver keeps, and may list the GPUs in another order.
    totals = sorted(it["memory_total_bytes"] for it in gpus)
    for found, expected in zip(totals, sorted(run.machine.facts["gpu_bytes"])):
        expect(0.9 < found / expected < 1.1, f"a GPU of {expected} bytes is shown with {found}")
    for gpu in gpus:
        expect(gpu["memory_used_bytes"] <= gpu["memory_total_bytes"], f"too much is used: {gpu}")

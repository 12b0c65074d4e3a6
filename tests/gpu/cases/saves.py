"""Whatever interrupts a training, it must end with the weights of an undisturbed run."""

import re
import signal

from job import expect, expect_cause, expect_equal
from machine import Unfit

from .case import case
from .hangs import limit

# Only the save under test may be there to resume from.
RESUME = "--auto-resume --save-every off --warm off --shutdown-grace 60s"
# As in the programs.
STEPS, TROUBLE_STEP = 60, 12


def expect_undisturbed_weights(run, job, program):
    calm = run.start(program, "--save-every off")
    calm.succeeds()
    found, expected = ([it["weights"] for it in each.results()] for each in (job, calm))
    expect_equal("the weights", found, expected)


def expect_resumed(job, step):
    expect_equal("where the ranks resumed", [it["began_at"] for it in job.results()], [step, step])
    expect_equal("the last step", job.report()["step"], STEPS)


def stop_and_resume(run, program, checkpoint):
    stopped = run.start(f"{program} --trouble dawdle", RESUME)
    stopped.hears("troubled")
    stopped.agent.send_signal(signal.SIGTERM)
    expect_equal("the exit code after SIGTERM", stopped.exits(), 143)
    said = re.search(r"the ranks have saved step (\d+)", stopped.log())
    expect(said, "the ranks did not save")
    step = int(said[1])
    for rank in (0, 1):
        last = int((stopped.folder / f"step-{rank}").read_text())
        expect_equal(f"the last step of rank {rank}", last, step)
    path = checkpoint.format(step)
    expect((stopped.folder / path).exists(), f"{path} is missing")
    resumed = run.start(program, RESUME, after=stopped)
    resumed.succeeds()
    expect_resumed(resumed, step)
    expect_undisturbed_weights(run, resumed, program)
    return stopped


@case(is_long=True)
def torn_save(run):
    job = run.start("own_saves.py --trouble kill", restarts=1)
    report = job.succeeds(restarts=1)
    expect_cause(report["attempts"][0]["cause"], "killed", 0)
    expect_resumed(job, 20)
    aside = list(job.folder.glob("**/.paceline/set-aside/**/step-40/rank-1.pt"))
    expect(aside, "rank 1's half of the torn save was not set aside")
    expect_undisturbed_weights(run, job, "own_saves.py")


@case(is_long=True)
def agreed_save(run):
    stop_and_resume(run, "with_loop.py", "out/loop-{}.pt")


@case(needs=("transformers", "accelerate"), is_long=True)
def trainer_with_fsdp(run):
    if not run.has_gpu:
        if int(run.machine.has["transformers"].split(".")[0]) < 5:
            raise Unfit("needs a GPU, or transformers 5 for FSDP2")
        run.remark = "Accelerate shards only on GPUs, so it was told that the CPUs are GPUs"
    stop_and_resume(run, "with_trainer.py", "out/checkpoint-{}/pytorch_model_fsdp.bin")


@case(is_long=True)
def loop_through_kill(run):
    job = run.start("with_loop.py --trouble dawdle", RESUME, restarts=1)
    job.hears("troubled")
    said = job.until("`agent checkpoint` saved", lambda: job.ask("checkpoint", seconds=20))
    step = int(re.search(r"step (\d+)", said)[1])
    job.status_at(step + 2)
    job.tell("die")
    report = job.succeeds(restarts=1)
    expect_cause(report["attempts"][0]["cause"], "killed", 0)
    # With default settings, whether the survivor saves depends on the device.
    alone = re.search(r"rank 1 has saved step (\d+) alone", job.log())
    expect_resumed(job, int(alone[1]) if alone else step)
    expect_undisturbed_weights(run, job, "with_loop.py")


def survive(run, trouble, kind, options=""):
    program, env = f"with_loop.py --trouble {trouble}", {"PACELINE_GPU_SURVIVORS": "1"}
    job = run.start(program, f"{RESUME} {options}", restarts=1, env=env)
    report = job.succeeds(restarts=1)
    expect_cause(report["attempts"][0]["cause"], kind, 1)
    job.expect_logged(f"rank 0 has saved step {TROUBLE_STEP} alone")
    expect_resumed(job, TROUBLE_STEP)
    expect_undisturbed_weights(run, job, "with_loop.py")


@case(is_long=True)
def survivor_of_kill(run):
    survive(run, "kill", "killed")


@case(is_long=True)
def survivor_of_hang(run):
    """On a GPU, rank 0 saves while its own stream is stuck in the all-reduce."""
    survive(run, "sleep", "hang", limit(run))

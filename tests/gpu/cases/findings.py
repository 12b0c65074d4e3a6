"""A training that runs and is wrong gets one finding, and still succeeds."""

from job import expect, expect_equal

from .case import case

STEPS = 150


def expect_findings(run, trouble, kinds):
    job = run.start(f"ddp.py --steps {STEPS} --hold --trouble {trouble}")
    job.status_at(STEPS)
    status = job.status_when("a finding", lambda it: len(it["findings"]) >= len(kinds))
    job.tell("go-on")
    report = job.succeeds()
    for name, found in (("status", status["findings"]), ("report", report["findings"])):
        expect_equal(f"the findings in the {name}", [it["kind"] for it in found], kinds)
        expect(all(it["text"] for it in found), f"a finding in the {name} has no text")


@case()
def finds_unsynchronized(run):
    expect_findings(run, "module", ["unsynchronized"])


@case()
def finds_bad_loss(run):
    expect_findings(run, "nan", ["bad_loss"])


@case()
def finds_nothing_wrong(run):
    expect_findings(run, "none", [])

"""The hook must leave CUDA graphs and torch.compile as they are."""

import math

from job import expect, expect_equal

from .case import case


@case(needs_gpu=True, is_long=True)
def cuda_graphs(run):
    # PyTorch's manual asks for this wherever DDP is captured.
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    job = run.start("graphs.py", "--hang-timeout auto", env=env)
    for rank in (0, 1):
        job.hears(f"capturing-{rank}")
    # The hook answers from a thread, where many a CUDA call would spoil the capture.
    job.until("an answer to `agent stacks`", lambda: job.ask("stacks"))
    job.tell("go-on")
    report = job.succeeds()
    job.expect_not_logged("no progress for")
    first, second = job.results()
    expect_equal("the updates on the device", first["updates"], first["steps"])
    # The script calls the optimizer once more, in the capture.
    expect(report["step"] - first["steps"] in (0, 1), f"{report['step']} steps were counted")
    expect_equal("the weights of rank 1", second["weights"], first["weights"])


@case(is_long=True)
def torch_compile(run):
    can_build = run.has_gpu and run.machine.facts["can_build_kernels"]
    backend = "inductor" if can_build else "aot_eager"
    run.remark = f"with {backend}"
    hooked, bare = (run.start(f"compiled.py {backend}", it) for it in ("", "--no-python-hook"))
    report = hooked.succeeds()
    bare.succeeds()
    for found, expected in zip(hooked.results(), bare.results()):
        expect(expected["graphs"] > 0, "nothing was compiled")
        expect_equal("the steps counted", report["step"], len(expected["losses"]))
        for name in ("graphs", "graph_breaks", "recompiles", "warnings"):
            expect_equal(f"the {name} with the hook", found[name], expected[name])
        # Inductor picks its kernels by timing them, and they sum in different orders.
        tolerance = 1e-3 if can_build else 0
        for ours, theirs in zip(found["losses"], expected["losses"]):
            is_same = math.isclose(ours, theirs, rel_tol=tolerance)
            expect(is_same, f"a loss is {ours} with the hook, and {theirs} without")

"""PyTorch's forward and backward passes: under DDP and FSDP, in autograd, and in CUDA graphs."""

import sys
from functools import partial
from time import monotonic
from weakref import WeakSet, ref

from .._hook.gloo_log import gloo_log
from .._hook.gpu_clock import GpuClock
from .._hook.observer import models
from .._hook.patching import Patches, uncompiled
from .._hook.process import Process
from .._hook.protocol import Feature, Slot
from .._hook.steps import OPTIMIZERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List


def checks(process: Process) -> "Any":
    """They begin with the first optimizer or data-parallel model, as they need all of torch."""
    if process.steps.checks is None:
        from .._checks import Checks

        process.steps.checks = Checks(process)
    return process.steps.checks


def ddp(patches: Patches, process: Process, module: "Any") -> None:
    """DDP waits in native code, in a callback at the end of the backward pass.

    A callback that is queued before it runs just before, and one that this queues runs just after.
    """
    torch, steps = sys.modules["torch"], process.steps
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def begin(group: "Callable[[], object]") -> None:
        now = monotonic()
        steps.work_ended = now - steps.waited - steps.loaded
        steps.waited -= now
        if steps.gpu is not None:
            steps.gpu.pause()
        if gloo_log.c10d:
            gloo_log.enter(group(), "all_reduce")
        queue(end)

    def end() -> None:
        steps.waited += monotonic()
        gloo_log.is_waiting = False
        if steps.gpu is not None:
            steps.gpu.resume()

    def accumulated(begins: "Callable[[], None]", *_: object) -> None:
        queue(begins)
        if process.survivor is not None:
            process.survivor.in_backward()

    def watch(model: "Any", parameters: "List[Any]", *_: object, **__: "Dict[str, object]") -> None:
        models[model] = None
        checks(process).shares_data(model.process_group)
        checks(process).drift.add(model, parameters)
        # Compiled autograd would trace the hook.
        if not getattr(
            getattr(sys.modules.get("torch._dynamo"), "config", None), "compiled_autograd", 0
        ):
            models[model] = parameters[0].view_as(parameters[0]).grad_fn.next_functions[0][0]
            begins = partial(begin, ref(model.process_group))
            models[model].register_hook(partial(accumulated, begins))  # type: ignore[attr-defined]
            _time_gpu(process, parameters[0].device)

    kind, broadcast = module.DistributedDataParallel, "_distributed_broadcast_coalesced"
    patches.before(kind, "_ddp_init_helper", watch)
    patches.set(kind, broadcast, steps.timing_waits(getattr(kind, broadcast)))


def _time_gpu(process: Process, device: "Any") -> None:
    if device.type == "cuda" and process.steps.gpu is None:
        give_up = partial(process.agent.give_up, Feature.TIME_THE_GPU)
        process.steps.gpu = GpuClock(sys.modules["torch"].cuda, device, give_up)
        process.agent.tell_of(Feature.TIME_THE_GPU)


def fsdp(patches: Patches, process: Process, module: "Any") -> None:
    def wrapped(_: None, model: "Any", *__: object, **___: object) -> None:
        checks(process).shares_data(model.process_group)

    patches.after(module.FullyShardedDataParallel, "__init__", wrapped)


def fsdp2(patches: Patches, process: Process, module: "Any") -> None:
    def made(_: None, weights: "Any", *__: object, **___: object) -> None:
        for name in "shard_process_group", "replicate_process_group":
            if hasattr(weights.mesh_info, name):
                checks(process).shares_data(getattr(weights.mesh_info, name))
        _time_gpu(process, weights.device)
        if process.steps.gpu is not None:
            process.steps.gpu.sharded.add(weights)

    patches.after(module.FSDPParamGroup, "__init__", made)


def autograd(patches: Patches, process: Process, module: "Any") -> None:
    """Each backward pass calls this first. So no frame of ours is on the stack during the pass."""
    steps, original = process.steps, module._make_grads

    def _make_grads(outputs: "Any", given: "Any", *rest: object, **options: object) -> object:
        made = original(outputs, given, *rest, **options)
        steps.work_began = steps.work_began or monotonic() - steps.waited - steps.loaded
        if steps.gpu is not None:
            steps.gpu.backward()
        # Only a loss needs no gradient. An optimizer comes before any that is trained on.
        if (
            steps.checks is not None
            and len(given) == 1
            and given[0] is None
            and made[0] is not None
        ):
            steps.checks.backward(outputs[0])
        return made

    patches.set(module, "_make_grads", uncompiled(_make_grads))


def graphs(patches: Patches, process: Process, module: "Any") -> None:
    """A replay runs no Python. It is a step if an optimizer stepped during the capture."""
    steps, made_before = process.steps, 0
    stepping: WeakSet[Any] = WeakSet()

    def began(*_: object, **__: object) -> None:
        nonlocal made_before
        made_before = steps.made

    def ended(_: None, graph: object, *__: object, **___: object) -> None:
        (stepping.add if steps.made != made_before else stepping.discard)(graph)

    def replayed(_: None, graph: object, *__: object, **___: object) -> None:
        steps.page[Slot.ACTIVE_AT] = monotonic()
        if stepping and graph in stepping and steps.counter == OPTIMIZERS:
            steps.stepped(steps.number + 1)

    patches.after(module.CUDAGraph, "capture_begin", began)
    patches.after(module.CUDAGraph, "capture_end", ended)
    patches.after(module.CUDAGraph, "replay", replayed)


PATCHES = {
    "torch.nn.parallel.distributed": ddp,
    "torch.distributed.fsdp.fully_sharded_data_parallel": fsdp,
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": fsdp2,
    "torch.distributed._composable.fsdp._fsdp_param_group": fsdp2,
    "torch.autograd": autograd,
    "torch.cuda.graphs": graphs,
}

"""Plain PyTorch: its groups, optimizers and loaders, and where its ranks wait for each other."""

import os
import sys
from functools import partial
from time import monotonic
from weakref import ref

from .._hook import facts
from .._hook.collectives import recorder
from .._hook.file_saves import write_file, write_opened, writer
from .._hook.gloo_log import gloo_log
from .._hook.observer import models
from .._hook.patching import Patches, argument, uncompiled
from .._hook.process import Process
from .._hook.saves import real_path
from .._hook.steps import NOBODY, OPTIMIZERS
from . import weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional


def groups(patches: Patches, process: Process, module: "Any") -> None:
    def changed(_: None, group: "Any", *__: object, **___: object) -> None:
        if group is None:
            process.left()
        else:
            process.joined(group.rank(), group.size())
            process.steps.open()
            if process.observer is not None:
                process.observer.join_groups(group.rank())

    patches.after(module, "_update_default_pg", changed)
    patches.after(module, "rendezvous", lambda _, url, *__, **___: process.meets(url))
    patches.set(module.Work, "wait", process.steps.timing_waits(module.Work.wait))
    if recorder("gloo") is None:
        patches.set(module.Work, "wait", gloo_log.logging_waits(module))


def optimizers(patches: Patches, process: Process, module: "Any") -> None:
    steps = process.steps

    def begin(optimizer: object) -> None:
        if steps.counter == NOBODY:
            return
        if not process.has_stepped:
            own = _own_count(optimizer) if steps.counter == OPTIMIZERS else None
            steps.expect()
            process.stepped(own or 0)
            is_known = steps.is_start_certain or not steps.has_loaded or own == 0
            if steps.counter == OPTIMIZERS and is_known and process.is_in_a_group:
                step = steps.start if steps.is_start_certain and own != 0 else 0
                process.resumes(step, is_declared=False, replica=_replica(optimizer))
        steps.optimizer_stepped(optimizer)

    # The first step runs code that is not ours, which torch.compile must not compile.
    # To turn that off takes longer than all the rest of a later step.
    begin_eagerly = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)(begin)

    def stepped(optimizer: object, *_: object) -> None:
        try:
            if steps.sole_optimizer() is optimizer:
                steps.stepped(steps.number + 1)
            elif steps.made and process.has_stepped:
                steps.optimizer_stepped(optimizer)
            else:
                begin_eagerly(optimizer)
        except Exception as error:
            process.agent.give_up("count steps", error)

    def restored(_: object, *arguments: object, **options: object) -> None:
        process.loads.restored_optimizer(argument(arguments, options, 1, "state_dict"))

    patches.after(module.Optimizer, "__init__", lambda *_, **__: steps.expect())
    patches.after(module.Optimizer, "load_state_dict", restored)
    module.register_optimizer_step_post_hook(uncompiled(stepped))


def _own_count(optimizer: "Any") -> "Optional[int]":
    """Adam and its kin count their steps, and a checkpoint restores that."""
    counts = (state["step"] for state in optimizer.state.values() if "step" in state)
    on_cpu = [it for it in counts if getattr(getattr(it, "device", None), "type", "cpu") == "cpu"]
    return max(0, int(max(on_cpu)) - 1) if on_cpu else None


def _replica(optimizer: "Any") -> int:
    """Sums up a few weights that plain DDP keeps alike on every rank. 0 if there are none."""
    from .._hook.replicas import digest, is_plain

    torch = sys.modules["torch"]
    trained = {id(it) for group in optimizer.param_groups for it in group["params"]}
    for model in list(models):
        own = [it for it in model.parameters() if it.requires_grad]
        is_synced = is_plain(model) and model.require_backward_grad_sync
        is_alike = own and is_synced and all(id(it) in trained for it in own)
        if is_alike and not (own[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return 1 + digest(own[-1]) % (2**32 - 1)
    return 0


def serialization(patches: Patches, process: Process, module: "Any") -> None:
    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        target, saves = argument(arguments, options, 1, "f"), process.saving()
        write = writer(original, arguments, options, 1, "f")
        content = argument(arguments, options, 0, "obj")
        name = getattr(target, "name", None) if hasattr(target, "write") else target
        parts = (content, *content.values()) if saves and isinstance(content, dict) else ()
        has_state = any(type(it) is dict and "param_groups" in it for it in parts)
        if saves is not None and saves.journal.has_snapshots:
            weights.check_trained(process)
        if saves is not None and has_state:
            saves.has_state(name, "param_groups" in content)
        if saves is not None and process.has_stepped and not saves.folders:
            # A module's `state_dict` has that attribute.
            has_weights = any(isinstance(it, dict) and hasattr(it, "_metadata") for it in parts)
            facts.saved(
                process.agent, name, facts.OWN, is_file=True, is_checkpoint=has_state or has_weights
            )
        if saves is not None and isinstance(target, (str, os.PathLike)):
            return write_file(saves, target, write, follows_links=True)
        path = real_path(getattr(target, "name", None))
        if saves is None or path is None:
            return write(None)
        # What was loaded from memory may have come from this file.
        was_loaded = path in process.loads.restored or process.loads.has_read_buffer
        return write_opened(saves, path, lambda: write(None), was_loaded)

    def loaded(content: object, *arguments: object, **options: object) -> None:
        process.loads.loaded(argument(arguments, options, 0, "f"), content)
        facts.loaded(process.agent, argument(arguments, options, 0, "f"))

    patches.around(module, "save", save)
    patches.after(module, "load", loaded)


def modules(patches: Patches, process: Process, module: "Any") -> None:
    def restored(_: object, *arguments: object, **options: object) -> None:
        process.loads.restored_weights(argument(arguments, options, 1, "state_dict"))

    patches.after(module.Module, "load_state_dict", restored)


def loaders(patches: Patches, process: Process, module: "Any") -> None:
    batches = module._BaseDataLoaderIter
    patches.set(batches, "__next__", process.steps.timing_loads(batches.__next__))


def loader_workers(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(
        module, "_set_worker_signal_handlers", lambda *_, **__: process.offer_workers_stack()
    )
    if "PACELINE_HOOK_SLURM" in os.environ:
        from .._hook import deferred_sigterm

        deferred_sigterm.loader_workers(patches, module)


def ddp(patches: Patches, process: Process, module: "Any") -> None:
    """DDP waits in native code, in a callback at the end of the backward pass.

    A callback that is queued before it runs just before, and one that this queues runs just after.
    """
    torch, steps = sys.modules["torch"], process.steps
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def begin(group: "Callable[[], object]") -> None:
        steps.waited -= monotonic()
        if gloo_log.c10d:
            gloo_log.enter(group(), "all_reduce")
        queue(end)

    def end() -> None:
        steps.waited += monotonic()
        gloo_log.is_waiting = False

    def accumulated(begins: "Callable[[], None]", *_: object) -> None:
        queue(begins)
        if process.survivor is not None:
            process.survivor.in_backward()

    def watch(model: "Any", parameters: "List[Any]", *_: object, **__: "Dict[str, object]") -> None:
        models[model] = None
        # Compiled autograd would trace the hook.
        if not getattr(
            getattr(sys.modules.get("torch._dynamo"), "config", None), "compiled_autograd", 0
        ):
            models[model] = parameters[0].view_as(parameters[0]).grad_fn.next_functions[0][0]
            begins = partial(begin, ref(model.process_group))
            models[model].register_hook(partial(accumulated, begins))  # type: ignore[attr-defined]

    kind, broadcast = module.DistributedDataParallel, "_distributed_broadcast_coalesced"
    patches.before(kind, "_ddp_init_helper", watch)
    patches.set(kind, broadcast, steps.timing_waits(getattr(kind, broadcast)))


def compiler(_: Patches, __: Process, module: "Any") -> None:
    """Inside a compiled function, each Python frame would be compiled, ours too."""
    # PyTorch 2.3 moved this from `skipfiles` to `trace_rules`, and 2.2 has both modules.
    if hasattr(module, "add"):
        module.add("paceline")


def build_lock(patches: Patches, process: Process, module: "Any") -> None:
    from .._hook.build_lock import guard

    guard(patches, process.agent, module.FileBaton)


def torchrun_grace(_: Patches, __: Process, module: "Any") -> None:
    """An older torchrun reads no variable, and kills its workers after 30 s."""
    grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if grace and module.PContext.close.__defaults__ == (None, 30):
        module.PContext.close.__defaults__ = (None, int(grace))


PATCHES = {
    "torch.distributed.distributed_c10d": groups,
    "torch.optim.optimizer": optimizers,
    "torch.serialization": serialization,
    "torch.nn.modules.module": modules,
    "torch.nn.parallel.distributed": ddp,
    "torch.utils.data.dataloader": loaders,
    "torch.utils.data._utils.signal_handling": loader_workers,
    "torch._dynamo.skipfiles": compiler,
    "torch._dynamo.trace_rules": compiler,
    "torch.utils.file_baton": build_lock,
    "torch.distributed.elastic.multiprocessing.api": torchrun_grace,
}

"""Plain PyTorch: its groups, optimizers and loaders, and where its ranks wait for each other."""

import os
import sys

from .._hook import facts
from .._hook.collectives import turn_recorder_on, why_unrecorded
from .._hook.file_saves import write_file, write_opened, writer
from .._hook.gloo_log import gloo_log
from .._hook.observer import models
from .._hook.patching import Patches, argument, uncompiled
from .._hook.process import Process
from .._hook.protocol import Feature
from .._hook.saves import real_path
from .._hook.steps import NOBODY, OPTIMIZERS
from . import passes, weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Optional


def groups(patches: Patches, process: Process, module: "Any") -> None:
    def changed(_: None, group: "Any", *__: object, **___: object) -> None:
        if process.is_helper:
            return
        if group is None:
            process.left()
        else:
            process.joined(group.rank(), group.size())
            process.steps.open()
            if process.observer is not None:
                process.observer.join_groups(group.rank())
            if group.size() > 1:
                process.agent.tell_of(
                    Feature.NAME_COLLECTIVES, _why_unnamed(module.get_backend_config())
                )

    def meets(_: object, url: str, *__: object, **___: object) -> None:
        process.meets(url)

    patches.after(module, "_update_default_pg", changed)
    patches.after(module, "rendezvous", meets)
    patches.before(module, "_new_process_group_helper", lambda *_, **__: turn_recorder_on())
    patches.set(module.Work, "wait", process.steps.timing_waits(module.Work.wait))
    if why_unrecorded("gloo"):
        patches.set(module.Work, "wait", gloo_log.logging_waits(module))


def _why_unnamed(backends: str) -> str:
    known = [it for it in ("nccl", "gloo") if it in backends]
    why = why_unrecorded(known[0]) if known else f"it reads no records of {backends}"
    return why and f"{why}, so it cannot prove a deadlock"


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
    eagerly = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
    begin_eagerly, check_eagerly = (
        eagerly(begin),
        eagerly(lambda optimizer: steps.checks.updated(optimizer)),
    )

    def stepped(optimizer: object, *_: object) -> None:
        try:
            if steps.sole_optimizer() is optimizer:
                steps.stepped(steps.number + 1)
            elif steps.made and process.has_stepped:
                steps.optimizer_stepped(optimizer)
            else:
                begin_eagerly(optimizer)
            if (
                steps.checks is not None
                and steps.made >= steps.checks.due
                and steps.counter != NOBODY
            ):
                check_eagerly(optimizer)
        except Exception as error:
            process.agent.give_up(Feature.COUNT_STEPS, error)

    def made(*_: object, **__: object) -> None:
        steps.expect()
        passes.checks(process)

    def restored(_: object, *arguments: object, **options: object) -> None:
        process.loads.restored_optimizer(argument(arguments, options, 1, "state_dict"))

    patches.after(module.Optimizer, "__init__", made)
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
    **passes.PATCHES,
    "torch.distributed.distributed_c10d": groups,
    "torch.optim.optimizer": optimizers,
    "torch.serialization": serialization,
    "torch.nn.modules.module": modules,
    "torch.utils.data.dataloader": loaders,
    "torch.utils.data._utils.signal_handling": loader_workers,
    "torch._dynamo.skipfiles": compiler,
    "torch._dynamo.trace_rules": compiler,
    "torch.utils.file_baton": build_lock,
    "torch.distributed.elastic.multiprocessing.api": torchrun_grace,
}

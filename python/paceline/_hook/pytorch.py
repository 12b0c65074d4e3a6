"""Plain PyTorch: its groups, optimizers and loaders, and where its ranks wait for each other."""

import os
import sys
from functools import partial
from time import monotonic
from weakref import ref

from .collectives import recorder
from .journal import journal
from .patching import after, around, before
from .process import Process
from .record import is_a_checkpoint
from .steps import NOBODY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List

# What scripts call the step in their checkpoints.
_STEP_KEYS = ("global_step", "step", "steps", "iter_num", "iteration", "iter", "it", "num_updates")


def groups(process: Process, module: "Any") -> None:
    def changed(_: None, group: "Any") -> None:
        if group is None:
            process.left()
        else:
            process.joined(group.rank(), group.size())
            process.steps.open()
            if process.observer is not None:
                process.observer.join_groups(group.rank())

    after(module, "_update_default_pg", changed)
    after(module, "rendezvous", lambda _, url, *__, **___: process.meets(url))
    process.steps.time_waits(module.Work, "wait")
    before(module, "broadcast", lambda *_, **__: setattr(process.steps, "has_broadcast", True))
    if recorder("gloo") is None:
        journal.watch(module)


def optimizers(process: Process, module: "Any") -> None:
    steps = process.steps

    def begin(optimizer: object) -> None:
        if steps.counter != NOBODY:
            process.stepped()
            steps.optimizer_stepped(optimizer)

    # The first step runs code that is not ours, which torch.compile must not compile.
    # To turn that off takes longer than all the rest of a later step.
    begin_eagerly = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)(begin)

    def stepped(optimizer: object, _: object, __: object) -> None:
        try:
            if steps.sole_optimizer() is optimizer:
                steps.stepped(steps.number + 1)
            elif steps.made and process.has_stepped:
                steps.optimizer_stepped(optimizer)
            else:
                begin_eagerly(optimizer)
        except Exception as error:
            process.agent.give_up("count steps", error)

    # torch.compile would warn of a hook that it tried to trace.
    vars(stepped)["_torchdynamo_disable"] = True
    module.register_optimizer_step_post_hook(stepped)
    after(module.Optimizer, "__init__", lambda *_, **__: steps.expect())
    after(module.Optimizer, "load_state_dict", lambda *_, **__: setattr(steps, "has_loaded", True))


def loading(process: Process, module: "Any") -> None:
    """A script that has loaded nothing begins at step 1."""

    latest: Any = None

    def opened(_: object, file: object, mode: str) -> None:
        nonlocal latest
        latest = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)

    def loaded(content: object, *_: object, **__: object) -> None:
        process.steps.has_loaded = True
        if type(content) is dict:
            found = [content[key] for key in _STEP_KEYS if type(content.get(key)) is int]
            # A pretrained model may have a step too.
            if found and is_a_checkpoint(os.path.realpath(latest)):
                process.steps.loaded_step = found[0]

    after(module, "_load", loaded)
    after(module, "_open_file_like", opened)


def weights(process: Process, module: "Any") -> None:
    after(
        module.Module,
        "load_state_dict",
        lambda *_, **__: setattr(process.steps, "has_loaded", True),
    )


def dcp_loading(process: Process, module: "Any") -> None:
    after(module, "_load_state_dict", lambda *_, **__: setattr(process.steps, "has_loaded", True))


def dcp_states(process: Process, module: "Any") -> None:
    """To give a fresh optimizer its state, it makes a step that changes nothing."""
    around(module, "_init_optim_state", process.steps.uncounted)


def loaders(process: Process, module: "Any") -> None:
    process.steps.time_loading(module._BaseDataLoaderIter)


def loader_workers(process: Process, module: "Any") -> None:
    after(module, "_set_worker_signal_handlers", lambda _: process.offer_workers_stack())
    if "PACELINE_HOOK_SLURM" in os.environ:
        from . import shield

        shield.loader_workers(module)


def ddp(process: Process, module: "Any") -> None:
    """DDP waits in native code, in a callback at the end of the backward pass.

    A callback that is queued before it runs just before, and one that this queues runs just after.
    """
    from .observer import models

    torch, steps = sys.modules["torch"], process.steps
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def begin(group: "Callable[[], object]") -> None:
        steps.waited -= monotonic()
        if journal.c10d:
            journal.enter(group(), "all_reduce")
        queue(end)

    def end() -> None:
        steps.waited += monotonic()
        journal.is_waiting = False

    def watch(model: "Any", parameters: "List[Any]", *_: object, **__: "Dict[str, object]") -> None:
        models[model] = None
        # Compiled autograd would trace the hook.
        if not getattr(
            getattr(sys.modules.get("torch._dynamo"), "config", None), "compiled_autograd", 0
        ):
            models[model] = parameters[0].view_as(parameters[0]).grad_fn.next_functions[0][0]
            begins = partial(begin, ref(model.process_group))
            models[model].register_hook(lambda *_: queue(begins))  # type: ignore[attr-defined]

    before(module.DistributedDataParallel, "_ddp_init_helper", watch)
    steps.time_waits(module.DistributedDataParallel, "_distributed_broadcast_coalesced")


def compiler(_: Process, module: "Any") -> None:
    """Inside a compiled function, each Python frame would be compiled, ours too."""
    # PyTorch 2.3 moved this from `skipfiles` to `trace_rules`, and 2.2 has both modules.
    if hasattr(module, "add"):
        module.add("paceline")


def build_lock(process: Process, module: "Any") -> None:
    from .build_lock import guard

    guard(process.agent, module.FileBaton)


def torchrun_grace(_: Process, module: "Any") -> None:
    """An older torchrun reads no variable, and kills its workers after 30 s."""
    grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if grace and module.PContext.close.__defaults__ == (None, 30):
        module.PContext.close.__defaults__ = (None, int(grace))

"""DeepSpeed's engine and its launcher."""

import os

from .._hook import facts
from .._hook.folder_saves import begin_folder, write_folder
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.steps import ENGINE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict


def _reads(engine: "Any") -> str:
    """Under ZeRO alone a rank reads its own shard, and rank 0's model."""
    is_zero_alone = (
        # Before that option, a missing shard had it skip the optimizer's state with a warning.
        hasattr(engine, "use_node_local_storage")
        and getattr(engine, "mp_world_size", 0) == 1
        and not any(getattr(engine, it, True) for it in ("has_moe_layers", "pipeline_parallelism"))
        and not engine.zero_elastic_checkpoint()
    )
    return facts.OWN if is_zero_alone else facts.ANY


def engine(patches: Patches, process: Process, module: "Any") -> None:
    """Under ZeRO its optimizer steps once for each group of parameters."""
    steps, latest = process.steps, -1

    def stepped(_: None, engine: "Any", *__: object, **___: object) -> None:
        nonlocal latest
        # Several engines may make one step.
        if steps.counter <= ENGINE and engine.global_steps != latest:
            latest = engine.global_steps
            steps.counter = ENGINE
            process.resumes(latest - 1, is_declared=True)
            process.stepped()
            steps.stepped(latest)

    def save(
        original: "Callable[..., object]", engine: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        saves, tag = process.saving(), argument(rest, options, 1, "tag")
        if saves is None:
            return original(engine, *rest, **options)
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        folder = os.path.join(argument(rest, options, 0, "save_dir"), name)
        facts.saved(process.agent, folder, _reads(engine))
        call = begin_folder(saves, folder, "../latest", is_collective=True, is_sharded=True)
        return write_folder(saves, call, lambda: original(engine, *rest, **options))

    patches.around(module.DeepSpeedEngine, "save_checkpoint", save)
    patches.around(module.DeepSpeedEngine, "load_checkpoint", facts.unnoted)
    patches.after(module.DeepSpeedEngine, "_take_model_step", stepped)
    patches.after(
        module.DeepSpeedEngine, "_configure_optimizer", lambda *_, **__: steps.hand_to(ENGINE)
    )


def launcher(patches: Patches, _: Process, module: "Any") -> None:
    """With no hostfile it would keep to this machine. It gets the others, as with --no_ssh."""
    if "PACELINE_HOOK_SPANS" not in os.environ:
        return
    machines, options = int(os.environ["NUM_MACHINES"]), None

    def parsed(given: "Any", *_: object, **__: object) -> None:
        nonlocal options
        if not given.no_ssh and not os.path.isfile(given.hostfile):
            options = given
            options.num_nodes = -1 if options.num_nodes == machines else options.num_nodes

    def span(encode: "Callable[..., object]", slots: "Dict[str, object]") -> object:
        if options is None:
            return encode(slots)
        options.no_ssh, options.node_rank = True, int(os.environ["MACHINE_ID"])
        options.master_addr = os.environ["PET_MASTER_ADDR"]
        options.master_port = os.environ["PET_MASTER_PORT"]
        return encode({f"machine-{it}": slots["localhost"] for it in range(machines)})

    patches.after(module, "parse_args", parsed)
    patches.around(module, "encode_world_info", span)


PATCHES = {"deepspeed.runtime.engine": engine, "deepspeed.launcher.runner": launcher}

"""DeepSpeed's engine and its launcher."""

import os

from .._hook import facts
from .._hook.agent import is_partial
from .._hook.folder_saves import begin_folder, write_folder
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.steps import ENGINE
from .passes import checks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict

_FIND_SHARDS = "_get_all_zero_checkpoint_names"


def _reads(engine: "Any") -> str:
    """Under ZeRO alone a rank reads its own shard, and rank 0's model."""
    is_zero_alone = (
        # Before that option, every rank loaded every shard.
        hasattr(engine, "use_node_local_storage")
        and hasattr(engine, _FIND_SHARDS)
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

    def configured(_: object, engine: "Any", *__: object, **___: object) -> None:
        steps.hand_to(ENGINE)
        if getattr(engine, "data_parallel_group", None) is not None:
            checks(process).shares_data(engine.data_parallel_group)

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

    def find_shards(
        original: "Callable[..., object]", engine: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        """It reads one shard, but wants all to exist. The agent may have left the others out."""
        found = original(engine, *rest, **options)
        if found is not None or not is_partial():
            return found
        folder, tag, is_bf16 = (
            argument(rest, options, *it) for it in enumerate(["load_dir", "tag", "bf16_mode"])
        )
        size, group = engine.loaded_checkpoint_dp_world_size, engine.optimizer.dp_process_group
        names = engine._get_mp_rank_zero_checkpoint_names(folder, tag, 0, size, is_bf16)
        is_as_saved = _reads(engine) == facts.OWN and size == module.dist.get_world_size(
            group=group
        )
        return (
            names
            if is_as_saved and os.path.exists(names[module.dist.get_rank(group=group)])
            else None
        )

    def found_shards(shards: object, *_: object, **__: object) -> None:
        # An older DeepSpeed would go on without the optimizer's state.
        if shards is None:
            facts.misses_files(process.agent)

    if hasattr(module.DeepSpeedEngine, _FIND_SHARDS):
        patches.around(module.DeepSpeedEngine, _FIND_SHARDS, find_shards)
        patches.after(module.DeepSpeedEngine, "_get_all_zero_checkpoints", found_shards)
    patches.around(module.DeepSpeedEngine, "save_checkpoint", save)
    patches.after(module.DeepSpeedEngine, "_take_model_step", stepped)
    patches.after(module.DeepSpeedEngine, "_configure_optimizer", configured)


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

"""DeepSpeed's engine and its launcher."""

import os

from .patching import after, around
from .process import Process
from .steps import ENGINE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict


def engine(process: Process, module: "Any") -> None:
    """Under ZeRO its optimizer steps once for each group of parameters."""
    steps, latest = process.steps, -1

    def stepped(_: None, engine: "Any", *__: object, **___: object) -> None:
        nonlocal latest
        # Several engines may make one step.
        if steps.counter <= ENGINE and engine.global_steps != latest:
            latest = engine.global_steps
            steps.counter = ENGINE
            process.stepped()
            steps.resumes(latest - 1)
            steps.stepped(latest)

    after(module.DeepSpeedEngine, "_take_model_step", stepped)
    after(module.DeepSpeedEngine, "_configure_optimizer", lambda *_, **__: steps.hand_to(ENGINE))


def launcher(_: Process, module: "Any") -> None:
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

    after(module, "parse_args", parsed)
    around(module, "encode_world_info", span)

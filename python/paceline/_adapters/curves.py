"""Under --auto-resume, Weights & Biases and MLflow go on with the run of the attempt before.

The Nth run that a rank begins is the same in every attempt, so a script's runs stay apart.
"""

import os

from .._hook.patching import Patches, argument, with_argument
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, Set

_TAG = "paceline.curve"
_WANDB_CHOICES = ("id", "resume_from", "fork_from")
_WANDB_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")


def _names(process: Process, library: str) -> "Iterator[str]":
    """The count is in a file, since the rank's earlier Pythons count too."""
    while True:
        rank = os.environ.get("RANK", "0")
        with open(f"{process.agent.folder}/attempt/{library}-{rank}", "a") as file:
            number = file.tell()
            file.write(".")
        yield f"{process.curve()}-{rank}-{number}"


def wandb(patches: Patches, process: Process, module: "Any") -> None:
    names = _names(process, "wandb")

    def init(original: "Callable[..., object]", *rest: object, **options: "Any") -> object:
        settings = options.get("settings")
        settings = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
        is_chosen = any(options.get(it) or settings.get(it) for it in (*_WANDB_CHOICES, "run_id"))
        is_chosen |= any(os.environ.get(it) for it in _WANDB_VARIABLES)
        # Lightning always passes "allow". Anything else says how the script means to resume.
        is_chosen |= (options.get("resume") or os.environ.get("WANDB_RESUME", "allow")) != "allow"
        if is_chosen or (module.run is not None and not options.get("reinit")):
            return original(*rest, **options)
        options = {**options, "id": next(names), "resume": "allow"}
        # A setting with a date in it is another in each attempt.
        if options.get("allow_val_change") is None:
            options["allow_val_change"] = True
        return original(*rest, **options)

    patches.around(module, "init", init)


def mlflow(patches: Patches, process: Process, module: "Any") -> None:
    names = _names(process, "mlflow")
    # By continued run, the parameters that it has. MLflow raises if one gets another value.
    logged: Dict[str, Set[str]] = {}

    def create(original: "Callable[..., object]", *rest: "Any", **options: "Any") -> object:
        client, name = rest[0], next(names)
        experiment = str(argument(rest, options, 1, "experiment_id"))
        for run in client.search_runs([experiment], f"tags.`{_TAG}` = '{name}'", max_results=1):
            logged[run.info.run_id] = set(run.data.params)
            client.update_run(run.info.run_id, status="RUNNING")
            return client.get_run(run.info.run_id)
        tags = {**(argument(rest, options, 3, "tags") or {}), _TAG: name}
        rest, options = with_argument(rest, options, 3, "tags", tags)
        return original(*rest, **options)

    def log_param(original: "Callable[..., object]", *rest: "Any", **options: "Any") -> object:
        has = logged.get(argument(rest, options, 1, "run_id"), ())
        if argument(rest, options, 2, "key") in has:
            return argument(rest, options, 3, "value")
        return original(*rest, **options)

    def log_batch(original: "Callable[..., object]", *rest: "Any", **options: "Any") -> object:
        has = logged.get(argument(rest, options, 1, "run_id"))
        if has:
            new = [it for it in argument(rest, options, 3, "params") or () if it.key not in has]
            rest, options = with_argument(rest, options, 3, "params", new)
        return original(*rest, **options)

    patches.around(module.MlflowClient, "create_run", create)
    patches.around(module.MlflowClient, "log_param", log_param)
    patches.around(module.MlflowClient, "log_batch", log_batch)


PATCHES = {"wandb": wandb, "mlflow.tracking.client": mlflow}

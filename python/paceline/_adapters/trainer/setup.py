"""What a Trainer is set up with, and keeping its batch on another number of ranks."""

import os
from contextlib import ExitStack

from ..._hook.patching import with_value
from ..._hook.protocol import News
from ..._hook.resuming import Found, Training
from ..._state import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Optional, Tuple

_ARGUMENTS = """learning_rate weight_decay optim adam_beta1 adam_beta2 adam_epsilon
    lr_scheduler_type max_grad_norm label_smoothing_factor""".split()


def settings_of(trainer: "Any") -> "Dict[str, Any]":
    args, model = trainer.args, trainer.model
    found = {name: getattr(args, name, None) for name in _ARGUMENTS}
    found[settings.SEED] = args.seed
    found[settings.BATCH] = args.train_batch_size * args.gradient_accumulation_steps
    # A script may work that out from the length, which a new run may extend.
    length = f"{args.max_steps} steps" if args.max_steps > 0 else f"{args.num_train_epochs} epochs"
    found[f"the warm-up for {length}"] = args.warmup_steps or getattr(args, "warmup_ratio", 0)
    trained = (getattr(it, "ds_numel", it.numel()) for it in model.parameters() if it.requires_grad)
    found["the number of trained weights"] = sum(trained)
    base = str(getattr(getattr(model, "config", None), "_name_or_path", ""))
    if not os.path.abspath(base).startswith(os.path.abspath(args.output_dir)):
        found[settings.BASE_MODEL] = base
    if hasattr(trainer.optimizer, "param_groups"):
        found.update(settings.of_optimizers([trainer.optimizer]))
    return {**found, **settings.of_data(trainer.train_dataset)}


def overshoot(found: Found, args: "Any") -> "List[str]":
    step, epoch = found.mark.get("step", 0), found.mark.get("epoch") or 0
    if args.max_steps > 0:
        return [f"it is past step {args.max_steps}"] * (step > args.max_steps)
    # A fraction of an epoch is rounded up to a whole step.
    return [f"it is past epoch {args.num_train_epochs}"] * (epoch >= args.num_train_epochs + 1)


def keep_batch(
    patches: ExitStack, training: Training, trainer: "Any", found: "Optional[Found]"
) -> None:
    """Trainer's order is the same on any number of ranks, so its place follows from the step."""
    args, world = trainer.args, training.world
    given = training.settings[settings.BATCH] * world
    training.batch = training.batch_to_keep(found, given)
    if trainer.is_deepspeed_enabled:
        # ZeRO's shards load only on as many ranks as wrote them.
        ranks = found.mark.get("world", world) if found else world
        return training.require_size(found, ranks, ranks)
    training.require_size(found, 1, training.batch)
    if training.batch == given:
        return
    rows = training.batch // world
    size = next(it for it in range(min(rows, args.train_batch_size), 0, -1) if rows % it == 0)
    changes: List[Tuple[object, str, object]] = [
        (args, "per_device_train_batch_size", size),
        (args, "gradient_accumulation_steps", rows // size),
        (trainer, "_train_batch_size", size),
    ]
    if not hasattr(trainer, "get_batch_samples"):
        # An older Trainer leaves the accumulation to Accelerate.
        state = trainer.accelerator.gradient_state
        changes.append((state, "plugin_kwargs", {**state.plugin_kwargs, "num_steps": rows // size}))
    for change in changes:
        patches.enter_context(with_value(*change))
    text = f"to keep its {training.batch} rows a step, each rank takes {rows // size} x {size}"
    training.remark(News.SAYS, text)

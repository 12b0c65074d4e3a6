"""A survivor's save under Trainer: Trainer's own code, on a copy that acts as rank 0."""

import copy
import os
from contextlib import ExitStack

import torch

from ..._hook.patching import with_value
from ..._hook.replicas import Doubt, Replica, in_this_thread
from ..._state import randomness
from . import dues

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List

    from ..._state import Parts


def replica_of(trainer: "Any") -> Replica:
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    others = [it for it in (scheduler, trainer.accelerator.scaler) if hasattr(it, "state_dict")]
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return Replica([], [], [], "the state is sharded")
    return Replica([trainer.model], [optimizer], others)


def early_stoppers(trainer: "Any") -> "List[Any]":
    callbacks = trainer.callback_handler.callbacks
    return [it for it in callbacks if hasattr(it, "early_stopping_patience_counter")]


def waits_of(trainer: "Any") -> "List[int]":
    return [it.early_stopping_patience_counter for it in early_stoppers(trainer)]


class RestingState:
    """Trainer's state at a step's end. To copy its log at each step would take ever longer."""

    def __init__(self, trainer: "Any", has_dues: bool) -> None:
        self.state, self.logged = copy.copy(trainer.state), len(trainer.state.log_history)
        self.has_dues, self.waits = has_dues, waits_of(trainer)
        self.callbacks = dues.callback_states(trainer) if has_dues else []

    def whole(self) -> "Any":
        state = copy.deepcopy(self.state)
        del state.log_history[self.logged :]
        return state


class Lone:
    """A survivor's save, while it is under way."""

    def __init__(self, path: str, resting: RestingState, parts_of_rank_0: "Parts") -> None:
        self.path, self.resting, self.parts_of_rank_0 = path, resting, parts_of_rank_0

    def amend(self, state: "Any", now: "Any") -> "Dict[str, Any]":
        """Corrects the `state` that is about to be written, and gives the rest of its mark."""
        then = self.resting.state
        # Trainer has looked for that beside this checkpoint, or has taken this one for it.
        state.best_model_checkpoint = then.best_model_checkpoint
        # A step that is the new best may have rotated the old one away, and is saved again.
        is_replaced = (
            self.resting.has_dues and now.best_model_checkpoint != then.best_model_checkpoint
        )
        needs = [it for it in [then.best_model_checkpoint] if it and not is_replaced]
        more = {"waits": self.resting.waits, "needs": needs}
        return {**more, "dues": True} if self.resting.has_dues else more


def claim(path: str) -> None:
    """On a shared disk, only one survivor makes the folder."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        os.mkdir(path)
    except FileExistsError:
        raise Doubt(f"{path} is there already") from None


def save(trainer: "Any", resting: RestingState, ranks: "List[Parts]", parent: str) -> None:
    def save_random_states(folder: str) -> None:
        for rank, parts in enumerate(ranks):
            states = randomness.states(parts)
            states["cpu"] = states.pop("torch")
            if "cuda" in states and len(ranks) > 1:
                # Each rank sets those of all its machine's devices, and uses one.
                states["cuda"] = [states["cuda"]] * torch.cuda.device_count()
            name = f"rng_state_{rank}.pth" if len(ranks) > 1 else "rng_state.pth"
            torch.save(states, os.path.join(folder, name))

    lone, kind = copy.copy(trainer), type(trainer.args)
    lone.state, lone.args = resting.whole(), copy.copy(trainer.args)
    lone.args.save_only_model = lone.args.push_to_hub = False
    lone._save_rng_state, lone.store_flos = save_random_states, lambda: None
    lone._get_output_dir = lambda trial: parent
    lone.is_world_process_zero = lone.is_local_process_zero = lambda: True
    should_save = property(in_this_thread(lambda _: True, kind.should_save.fget))
    with ExitStack() as patches:
        patches.enter_context(with_value(kind, "should_save", should_save))
        for callback, state in resting.callbacks:
            patches.enter_context(with_value(callback, "state", lambda state=state: state))
        lone._save_checkpoint(lone.model_wrapped, None)

"""The things that a Loop was given, and their state."""

import sys

import torch
from torch.nn.parameter import is_lazy

from .._hook import peers
from .._state import rows
from .._state.tensors import Fingerprints, Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterator, List

    from .._state import Parts

STATE = "state/"


class _Dict:
    """A dict of the script's, which a resume fills in place."""

    def __init__(self, values: "Dict[Any, Any]") -> None:
        self.values = values

    def state_dict(self) -> "Dict[Any, Any]":
        return dict(self.values)

    def load_state_dict(self, state: "Dict[Any, Any]") -> None:
        for name, value in state.items():
            own: Any = self.values.get(name)
            if torch.is_tensor(own) and torch.is_tensor(value) and own.shape == value.shape:
                # The script, or an optimizer, may have that very tensor.
                own.data.copy_(value)
            else:
                self.values[name] = value


def _unwrapped(module: "Any") -> "Any":
    """So that the names of its weights are the same with and without DDP and torch.compile."""
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    while isinstance(module, wrappers) or "_orig_mod" in module._modules:
        module = module.module if isinstance(module, wrappers) else module._orig_mod
    return module


def _is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


class Contents:
    def __init__(self, given: "Dict[str, Any]") -> None:
        self.modules: Dict[str, Any] = {}
        self.optimizers: Dict[str, Any] = {}
        self.others: Dict[str, Any] = {}
        # DGL's, which are on its servers.
        self.remote: Dict[str, Dict[str, Any]] = {}
        for name, thing in given.items():
            remote = rows.tensors_of(thing)
            if remote is not None:
                self.remote[name] = remote
            elif isinstance(thing, torch.nn.Module):
                self.modules[name] = _unwrapped(thing)
            elif isinstance(thing, torch.optim.Optimizer):
                # Accelerate wraps the optimizer, and keeps the scaler there.
                is_wrapped = type(thing).__module__ == "accelerate.optimizer"
                self.optimizers[name] = thing.optimizer if is_wrapped else thing
                scaler = is_wrapped and thing.scaler
                self.others.update({f"{name}_scaler": scaler} if scaler else {})
            elif hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
                self.others[name] = thing
            elif isinstance(thing, dict):
                self.others[name] = _Dict(thing)
            elif thing is not None:
                raise TypeError(
                    f"paceline.Loop cannot save {name}, as {type(thing).__name__} has no "
                    "state_dict and load_state_dict; put plain values in a dict"
                )
        self.check()

    def names(self) -> "List[str]":
        return [*self.modules, *self.optimizers, *self.others, *self.remote]

    def _all_weights(self) -> "Iterator[Any]":
        return (it for module in self.modules.values() for it in module.parameters())

    def weights(self) -> "List[Any]":
        return [it for it in self._all_weights() if not is_lazy(it)]

    def fingerprint(self) -> object:
        """Where it cannot be sure, it equals no other."""
        buffers = (it for own in self.modules.values() for it in own.buffers() if not is_lazy(it))
        tensors = [*self.weights(), *buffers]
        return Fingerprints(tensors).take() if all(it.is_cpu for it in tensors) else object()

    def check(self) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        inner = (it for module in self.modules.values() for it in module.modules())
        if fsdp and any(isinstance(it, fsdp.FullyShardedDataParallel) for it in inner):
            raise TypeError("paceline.Loop cannot save the first FSDP; use fully_shard")
        loose = (it.values.values() for it in self.others.values() if isinstance(it, _Dict))
        known = {*map(id, self._all_weights()), *(id(it) for values in loose for it in values)}
        for name, optimizer in self.optimizers.items():
            if any(
                id(it) not in known for group in optimizer.param_groups for it in group["params"]
            ):
                raise ValueError(
                    f"{name} trains weights that paceline.Loop was not given; "
                    "pass their model too, as in model=model"
                )

    def has(self, optimizer: object) -> bool:
        """A wrapper that was given, such as ZeRO's or Lookahead, answers for the one inside it."""
        if any(optimizer is it for it in self.optimizers.values()):
            return True
        given = [*self.optimizers.values(), *self.others.values()]
        return any(
            optimizer is it
            for own in given
            for it in getattr(own, "__dict__", {}).values()
            if hasattr(own, "zero_grad")
        )

    def is_sharded(self) -> bool:
        return bool(self.remote) or any(map(_is_sharded, self.weights()))

    def small_parts(self) -> "Parts":
        """Each rank may have its own of those."""
        frozen = {name: Frozen(it.state_dict()) for name, it in self.others.items()}
        return {STATE + name: it.data for name, it in frozen.items() if not it.large}

    def whole(self) -> "Dict[str, Any]":
        """All but the shards."""
        things = {} if self.is_sharded() else {**self.modules, **self.optimizers}
        return {name: it.state_dict() for name, it in {**things, **self.others}.items()}

    def gather(self) -> None:
        """On all ranks, before rank 0 takes the whole state."""
        for optimizer in self.optimizers.values():
            if hasattr(optimizer, "consolidate_state_dict"):
                optimizer.consolidate_state_dict()

    def _tree(self) -> "Any":
        return torch.nn.ModuleDict(self.modules)

    def shards(self) -> "Dict[str, Any]":
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, moments = get_state_dict(self._tree(), list(self.optimizers.values()))
        return {"weights": weights, "optimizers": moments, **self._rows()}

    def _rows(self) -> "Dict[str, Any]":
        """A load writes straight into these. An embedding may be given with its optimizer too."""
        named = {
            id(it): (f"{name}/{key}", it)
            for name, own in sorted(self.remote.items())
            for key, it in own.items()
        }
        return {f"rows/{name}/{peers.rank()}": rows.own_rows(it) for name, it in named.values()}

    def load_shards(self, state: "Dict[str, Any]") -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        given = {"model_state_dict": state["weights"], "optim_state_dict": state["optimizers"]}
        set_state_dict(self._tree(), list(self.optimizers.values()), **given)
        if self.remote and peers.world() > 1:
            # No rank may read a row before it is loaded.
            torch.distributed.barrier()

    def load_whole(self, state: "Dict[str, Any]") -> None:
        for name, thing in {**self.modules, **self.optimizers}.items():
            thing.load_state_dict(state[name])

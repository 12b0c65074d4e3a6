"""A training of which every rank has the whole state, and that state at the end of a step."""

import sys
import zlib
from _thread import get_ident
from contextlib import ExitStack, contextmanager

import torch

from .._state.tensors import SMALL_BYTES, Fingerprints, Frozen, from_bytes, size_of, to_bytes
from . import peers
from .observer import models
from .patching import with_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, List, Optional, Sequence, Tuple

# For what is copied at each step.
MOST_BYTES = 1 << 20


class Doubt(Exception):
    """Why a survivor does not save."""


def is_plain(ddp: "Any") -> bool:
    """Whether it gives all ranks the same gradients."""
    is_changed = ddp._join_config.enable or ddp.parameters_to_ignore or ddp._comm_hooks
    return ddp.process_group is torch.distributed.group.WORLD and not is_changed


def digest(weight: "Any") -> int:
    """Of its first few values."""
    return zlib.crc32(to_bytes(weight.detach().reshape(-1)[:64]))


class Replica:
    def __init__(
        self,
        modules: "Sequence[Any]",
        optimizers: "Sequence[Any]",
        others: "Sequence[Any]",
        obstacle: str = "",
    ) -> None:
        """The `others` have a `state_dict`, which is taken at each step."""
        self.optimizers, self.others, self.known_obstacle = optimizers, others, obstacle
        self.weights = [it for module in modules for it in module.parameters()]
        self.trained = [
            it for own in optimizers for its in own.param_groups for it in its["params"]
        ]
        buffers = [
            (owner, name)
            for owner in dict.fromkeys(it for module in modules for it in module.modules())
            for name, it in owner._buffers.items()
            if it is not None and name not in owner._non_persistent_buffers_set
        ]
        self.small = [it for it in buffers if size_of(it[0]._buffers[it[1]]) <= SMALL_BYTES]
        self.large = sorted(set(buffers) - set(self.small), key=buffers.index)
        self.is_on_gpu = any(it.device.type != "cpu" for it in self.weights + self.trained)
        # Their own code may put their plain numbers into a checkpoint.
        inner = (it for module in modules for it in module.modules())
        usual = torch.nn.Module.get_extra_state
        self.speakers = [*modules, *(it for it in inner if type(it).get_extra_state is not usual)]
        self.attributes: List[Tuple[Any, str, object]] = []
        self.fingerprints = Fingerprints(self.weights)
        self.fingerprint: object = None
        self.large_digest = 0
        self.frozen = Frozen(None)

    def obstacle(self) -> "Optional[str]":
        if self.known_obstacle:
            return self.known_obstacle
        shared = {id(it) for ddp in list(models) if is_plain(ddp) for it in ddp.parameters()}
        if any(type(it).__module__.startswith("torch.distributed") for it in self.optimizers):
            return "the optimizer's state is sharded"
        if any(type(it) not in (torch.nn.Parameter, torch.Tensor) for it in self.trained):
            return "the weights are sharded, or of a special kind"
        if peers.world() > 1 and any(
            it.requires_grad and id(it) not in shared for it in self.trained
        ):
            return "the weights are not all under plain DDP"
        if sum(size_of(owner._buffers[name]) for owner, name in self.small) > MOST_BYTES:
            return "the model's buffers are too large to hand over at each step"
        self.large_digest = self._digest_of_large()
        return None

    def _digest_of_large(self) -> int:
        return sum(zlib.crc32(to_bytes(owner._buffers[name])) for owner, name in self.large)

    def buffers(self) -> bytes:
        return b"".join([to_bytes(owner._buffers[name]) for owner, name in self.small])

    def freeze(self) -> None:
        groups = [[{**it, "params": None} for it in own.param_groups] for own in self.optimizers]
        self.frozen = Frozen([groups, [it.state_dict() for it in self.others]])
        self.fingerprint = self.fingerprints.take()
        self.attributes = [
            (owner, name, value)
            for owner in self.speakers
            for name, value in vars(owner).items()
            if type(value) in (int, float) and name[0] != "_"
        ]
        if len(self.frozen.data) > MOST_BYTES:
            raise Doubt("the training's state is too large to copy at each step")

    def check(self) -> None:
        if self.fingerprints.take() != self.fingerprint or self.frozen.has_changed():
            raise Doubt("something other than the optimizer changes the weights")
        if self._digest_of_large() != self.large_digest:
            raise Doubt("a large buffer of the model changes")

    @contextmanager
    def as_it_was(self, buffers: bytes) -> "Iterator[None]":
        """Meanwhile each `state_dict` is that of the step's end, with those buffers of rank 0's."""
        groups, states = self.frozen.thaw()
        whole = [it.state_dict() for it in self.optimizers]
        for state, old in zip(whole, groups):
            now = state["param_groups"]
            if len(now) != len(old):
                raise Doubt("the optimizer has got new parameters")
            state["param_groups"] = [{**its, "params": it["params"]} for it, its in zip(now, old)]
        with ExitStack() as patches:
            for owner, state in zip([*self.optimizers, *self.others], [*whole, *states]):
                patches.enter_context(with_value(owner, "state_dict", _giving(state)))
            for change in self.attributes:
                patches.enter_context(with_value(*change))
            for owner, name, buffer in self._unpack(buffers):
                patches.callback(owner._register_state_dict_hook(_putting(name, buffer)).remove)
            yield

    def _unpack(self, data: bytes) -> "Iterator[Tuple[Any, str, Any]]":
        if len(data) != sum(size_of(owner._buffers[name]) for owner, name in self.small):
            raise Doubt("a buffer of the model has changed its size")
        at = 0
        for owner, name in self.small:
            like = owner._buffers[name]
            yield owner, name, from_bytes(data[at : at + size_of(like)], like.dtype, like.shape)
            at += size_of(like)


def _giving(state: object) -> "Callable[..., object]":
    return lambda *_, **__: state


def _putting(name: str, buffer: object) -> "Callable[..., None]":
    def put(_: object, state: "Any", prefix: str, __: object) -> None:
        if prefix + name in state:
            state[prefix + name] = buffer

    return put


def in_this_thread(own: "Callable[..., Any]", usual: "Callable[..., Any]") -> "Callable[..., Any]":
    thread = get_ident()
    return lambda *rest, **options: (own if get_ident() == thread else usual)(*rest, **options)


@contextmanager
def as_rank_0_alone() -> "Iterator[None]":
    """In this thread a barrier is passed at once, and any other collective is refused."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        yield
        return
    is_outside = c10d._rank_not_in_group

    def refuse(group: object) -> object:
        # Each collective asks this first.
        caller = sys._getframe(2).f_code.co_name
        if caller.lstrip("_").startswith("get_"):
            return is_outside(group)
        if "barrier" in caller:
            return True
        raise Doubt(f"the save needs the other ranks, for {caller}")

    with ExitStack() as patches:
        for owner, name, own in [
            (c10d, "_rank_not_in_group", refuse),
            (c10d, "_warn_not_in_group", _giving(None)),
            (torch.distributed, "get_rank", _giving(0)),
        ]:
            patches.enter_context(
                with_value(owner, name, in_this_thread(own, getattr(owner, name)))
            )
        yield

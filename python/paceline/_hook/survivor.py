"""After a fault, a rank that has outlived it saves the last completed step for all.

From the end of a step until the next update, the state is at rest. A thread can save it then,
whatever the training waits for. The agent's end is in supervisor/survivors.rs.
"""

import _thread
import atexit
import copy
import functools
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._state import randomness
from .._state.tensors import are_finite
from . import peers
from .handover import EARLY, FINAL, SAVING, SETTLED, Handover
from .patching import argument, uncompiled, with_argument
from .protocol import Feature, News, Slot
from .replicas import MOST_BYTES, Doubt, Replica, as_rank_0_alone, digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, List, Optional, Set, Tuple

    from .._state import Parts
    from .process import Process

    # It gets the step and each rank's parts, and gives the path, unless that step is saved already.
    Save = Callable[[int, List[Parts]], Optional[str]]

_PAUSE_SECONDS = 0.025
# For rank 0 to say that it saves, and for a message that is on its way.
_WORD_SECONDS = 0.25
_AUDITS = (1, 4)
# An update that outlasts the quickest by so many times, and so many seconds, has more in it.
_SLOW_TIMES, _SLOW_SECONDS = 3, 0.25
# The parts that are no state to be saved.
_REPLICA, _RESTLESS, _BUFFERS = "replica", "restless", "buffers"


def infer(early: "Parts", own_early: "Parts", own: "Parts") -> "Optional[Parts]":
    """The state at a step's end of a rank that was last heard in that step's backward pass."""
    restless, own_restless = (set(it.get(_RESTLESS, b"").split()) for it in (early, own_early))
    if not restless <= own_restless:
        return None
    changed = {it for it in {*own, *own_early} - {_RESTLESS} if own.get(it) != own_early.get(it)}
    # What has changed here since then has changed there too, and alike if it was alike.
    if any(early.get(it) != own_early.get(it) for it in changed):
        return None
    kept = {name: data for name, data in early.items() if name not in changed}
    return {**kept, **{name: own[name] for name in changed if name in own}}


@functools.lru_cache(None)
def _watch_updates(process: "Process") -> None:
    def updating(_: object, arguments: "Any", options: "Any") -> "Any":
        survivor, closure = process.survivor, argument(arguments, options, 1, "closure")
        if survivor is None:
            return None
        if not callable(closure):
            survivor.leave_rest()
            return None

        def then_leave(*rest: object, **more: object) -> object:
            """Lightning makes its whole forward and backward pass in there."""
            loss = closure(*rest, **more)
            survivor.leave_rest()
            return loss

        return with_argument(arguments, options, 1, "closure", then_leave)

    register_optimizer_step_pre_hook(uncompiled(updating))


class Survivor:
    def __init__(
        self,
        process: "Process",
        replica: Replica,
        save: "Save",
        own_parts: "Callable[[], Parts]",
    ) -> None:
        """All ranks make one, before their first step."""
        self.process, self.page, self.pid = process, process.steps.page, os.getpid()
        self.replica, self.save, self.own_parts = replica, save, own_parts
        # The last two steps that it has rested at, and its parts before and at the last.
        self.step = self.step_before = -1
        self.early: Parts = {}
        self.rested: Tuple[Parts, Parts] = ({}, {})
        # The parts that have ever changed between a backward pass and the end of its step.
        self.restless: Set[str] = set()
        self.is_resting, self.has_raised, self.updates = False, False, 0
        self.left_at, self.longest_update, self.shortest_update = 0.0, 0.0, float("inf")
        # Its age, and how much of that went on evaluations and the like, with no rest.
        self.born, self.exposed = time.monotonic(), 0.0
        # Whether an evaluation or a save follows the rest, and that rest once it has settled.
        self.has_dues = False
        self.unsettled: Optional[Tuple[Tuple[Parts, Parts], Replica]] = None
        self.tried: Optional[Tuple[int, bool]] = None
        self.ready: Any = None
        self.turn, self.wanted, self.done = threading.RLock(), threading.Event(), threading.Event()
        is_untried = replica.is_on_gpu and not os.environ.get("PACELINE_GPU_SURVIVORS")
        obstacle = "saves by a survivor are off on GPUs" if is_untried else replica.known_obstacle
        self.handover = Handover(peers.unique("handover"), not obstacle)
        self.rank, self.world, self.is_on = self.handover.rank, self.handover.world, True
        self.is_saver = self.rank in self.handover.savers
        if process.survivor is not None:
            process.survivor.close()
        if not self.handover.is_on:
            self.close(obstacle or "the ranks cannot hand their state over")
            return
        process.survivor = self
        process.agent.tell_of(Feature.SAVE_AFTER_A_CRASH)
        atexit.register(self.close)
        _watch_updates(process)
        self.page[Slot.COVERED], self.page[Slot.CAN_RESCUE] = self.world > 1, self.is_saver
        if self.is_saver:
            # Not through `threading`, as some scripts join every thread that it lists.
            _thread.start_new_thread(self._run, ())

    @classmethod
    def of(
        cls,
        process: "Process",
        replica: "Callable[[], Replica]",
        save: "Save",
        own_parts: "Callable[[], Parts]",
    ) -> "Survivor":
        """A rank that cannot look at its training must still answer the others."""
        try:
            found = replica()
            found.known_obstacle = found.obstacle() or ""
        except Exception as error:
            found = Replica([], [], [], _in_words(error))
        return cls(process, found, save, own_parts)

    def close(self, reason: str = "") -> None:
        if os.getpid() != self.pid:
            return
        with self.turn:
            if self.is_on:
                self.is_on = False
                self.page[Slot.COVERED] = self.page[Slot.CAN_RESCUE] = 0
                self.process.survivor = None
                self.handover.close()
                atexit.unregister(self.close)
                if reason:
                    self.process.agent.tell_of(Feature.SAVE_AFTER_A_CRASH, reason)
                if reason and self.world > 1 and self.rank == 0:
                    text = f"a crash will go back to the last periodic save, as {reason}"
                    self.process.agent.send(News.SAYS, text)

    def _guarded(self, work: "Callable[[], None]") -> None:
        """No trouble of ours may reach the training."""
        if self.is_on:
            try:
                with self.turn:
                    work()
            except Exception as error:
                self.close(_in_words(error))

    def _parts(self) -> "Parts":
        parts = {**randomness.capture(), **self.own_parts()}
        if sum(map(len, parts.values())) > MOST_BYTES:
            raise Doubt("a rank's own state is too large to hand over at each step")
        parts[_RESTLESS] = " ".join(sorted(self.restless)).encode()
        if self.rank == 0:
            parts[_BUFFERS] = self.replica.buffers()
        return parts

    def in_backward(self) -> None:
        """Before the gradients' last all-reduce, so no saver ends the step without these parts."""

        def hand_over() -> None:
            weights = str(digest(self.replica.trained[-1])).encode()
            self.early = {**self._parts(), _REPLICA: weights}
            self.handover.send(self.step, EARLY, self.early)

        self._guarded(hand_over)

    def rest(self, step: int, parts: "Optional[Parts]" = None, has_dues: bool = False) -> None:
        """At the end of a step, where a resume could begin. `parts` stand for the present ones."""

        def note() -> None:
            final = {**self._parts(), **(parts or {}), _REPLICA: self.early.get(_REPLICA, b"")}
            if step != self.step:
                self.step_before, self.step = self.step, step
            changed = (it for it in self.early if self.early[it] != final.get(it))
            self.restless.update(it.replace(" ", "_") for it in changed if it != _RESTLESS)
            self.rested, self.has_dues, self.unsettled = (self.early, final), has_dues, None
            self.handover.send(step, FINAL, final)
            if self.is_saver:
                self.replica.freeze()
            if self.replica.is_on_gpu:
                self.ready = torch.cuda.current_stream().record_event()
            self.is_resting = True
            if self.left_at:
                self._time_update(time.monotonic())

        if not (self.is_resting and step == self.step):
            self._guarded(note)

    def _time_update(self, now: float) -> None:
        took = now - self.left_at
        self.longest_update = max(self.longest_update, took)
        self.shortest_update = min(self.shortest_update, took)
        if took > _SLOW_TIMES * self.shortest_update + _SLOW_SECONDS:
            self.exposed += took
        if self.exposed and self.world > 1:
            self.page[Slot.COVERED] = 1 - self.exposed / (now - self.born)

    @contextmanager
    def joint_save(self) -> "Iterator[None]":
        """Around a save by all ranks, which may return on one while another is cut off."""
        with self.turn:
            was_resting, self.is_resting, self.has_dues = self.is_resting, False, True
        try:
            yield
        finally:
            self.is_resting = was_resting

    def settle(self) -> None:
        """This rank has done the step's dues. The rest before them stands until all ranks have."""

        def note() -> None:
            self.unsettled = (self.rested, copy.copy(self.replica))
            final = {**self._parts(), _REPLICA: self.rested[1][_REPLICA]}
            self.rested = (self.rested[0], final)
            self.handover.send(self.step, SETTLED, final)
            if self.is_saver:
                self.replica.freeze()

        if self.is_resting and self.has_dues and self.unsettled is None:
            self._guarded(note)

    def _go_to_common_rest(self) -> None:
        if self.unsettled is None:
            return
        others = (it for it in range(self.world) if it != self.rank)
        if all(self._await(it, self.step, SETTLED) is not None for it in others):
            self.has_dues = False
        else:
            (self.rested, self.replica), self.unsettled = self.unsettled, None

    def leave_rest(self) -> None:
        """Before the state changes. It waits for a save that is under way."""
        if not self.is_resting:
            return
        if self.replica.is_on_gpu:
            # NCCL has only queued the step's collectives, and they may yet fail.
            torch.cuda.current_stream().synchronize()

        def leave() -> None:
            self.is_resting, self.left_at = False, time.monotonic()
            self.updates += 1
            # So that the periodic saves know early that no survivor would save.
            if self.is_saver and self.updates in _AUDITS:
                self.replica.check()

        self._guarded(leave)

    def after_error(self) -> None:
        """The training has raised, and its thread waits here."""
        if self.is_on and self.is_saver and os.getpid() == self.pid:
            self.has_raised = True
            self.done.clear()
            self.wanted.set()
            while self.is_on and not self.done.wait(_PAUSE_SECONDS):
                pass

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGRTMIN - 2))
        page = self.page
        while self.is_on:
            is_wanted = self.wanted.wait(_PAUSE_SECONDS)
            is_asked = page[Slot.RESCUE_REQUEST] and page[Slot.CAN_RESCUE]
            self._guarded(self._receive)
            if is_wanted or is_asked:
                self.wanted.clear()
                page[Slot.IS_RESCUING] = 1
                with suppress(Exception):
                    self._rescue()
                if is_asked:
                    page[Slot.CAN_RESCUE] = 0
                page[Slot.IS_RESCUING] = 0
                if is_wanted:
                    self.done.set()

    def _receive(self) -> None:
        if self.is_on:
            self.handover.receive()

    def _rescue(self) -> None:
        # An update that is under way will end, unless this is the rank that hangs.
        deadline = time.monotonic() + min(5, 0.5 + 2 * self.longest_update)
        while not (self.is_resting or self.has_raised) and time.monotonic() < deadline:
            time.sleep(0.002)
        with self.turn:
            tried, self.tried = self.tried, (self.step, self.is_resting)
            if not self.is_on or tried == self.tried or self.step < 0:
                return
            began = time.monotonic()
            try:
                path = self._save()
            except Exception as error:
                text = f"rank {self.rank} does not save the last step alone, as {_in_words(error)}"
                return self.process.agent.send(News.WARNS, text)
        if path:
            took = f"{time.monotonic() - began:.2f}s"
            text = f"rank {self.rank} has saved step {self.step} alone, in {took}: {path}"
            self.process.agent.send(News.SAYS, text)

    def _save(self) -> "Optional[str]":
        if not self.is_resting:
            raise Doubt("it was updating the weights, evaluating or saving")
        if self.step_before < 0 or self._does_the_other_save():
            return None
        self._go_to_common_rest()
        with ExitStack() as scope:
            if self.replica.is_on_gpu:
                scope.enter_context(self._side_stream())
            ranks = [self._parts_of(it) for it in range(self.world)]
            self.replica.check()
            if len({it.get(_REPLICA) for it in ranks}) > 1:
                raise Doubt("the ranks' weights differ")
            if not are_finite(self.replica.trained):
                raise Doubt("the weights are not finite")
            self.handover.send(self.step, SAVING, self.rested[1])
            scope.enter_context(self.replica.as_it_was(ranks[0][_BUFFERS]))
            scope.enter_context(as_rank_0_alone())
            saves = self.process.saving()
            if saves is not None:
                scope.enter_context(saves.alone())
            ours = (_REPLICA, _RESTLESS, _BUFFERS)
            return self.save(self.step, [{k: it[k] for k in it if k not in ours} for it in ranks])

    def _side_stream(self) -> "Any":
        """The training's own stream may be stuck in a collective."""
        if self.has_raised and self.world > 1:
            raise Doubt("NCCL may have aborted, and kernels may have run on incomplete data")
        deadline = time.monotonic() + 5
        while not self.ready.query():
            if time.monotonic() > deadline:
                raise Doubt("the GPU has not finished the last update")
            time.sleep(0.002)
        torch.cuda.set_device(self.replica.trained[0].device)
        return torch.cuda.stream(torch.cuda.Stream())

    def _does_the_other_save(self) -> bool:
        handover, deadline = self.handover, time.monotonic() + _WORD_SECONDS
        while True:
            handover.receive()
            others = (it for it in handover.savers if it != self.rank)
            if any(handover.message(it, self.step, SAVING) is not None for it in others):
                return True
            if self.rank == 0 or not handover.is_connected(0) or time.monotonic() > deadline:
                return False
            time.sleep(0.002)

    def _parts_of(self, rank: int) -> "Parts":
        if rank == self.rank:
            return self.rested[1]
        final = self._await(rank, self.step, SETTLED if self.unsettled else FINAL)
        early = self.handover.message(rank, self.step_before, EARLY)
        parts = final or (early and infer(early, *self.rested))
        if not parts:
            raise Doubt(f"the random state of rank {rank} at step {self.step} is not known")
        return parts

    def _await(self, rank: int, step: int, kind: int) -> "Optional[Parts]":
        handover, deadline = self.handover, time.monotonic() + _WORD_SECONDS
        found = handover.message(rank, step, kind)
        while found is None and handover.is_connected(rank) and time.monotonic() < deadline:
            time.sleep(0.002)
            handover.receive()
            found = handover.message(rank, step, kind)
        return found


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, Doubt) else f"it met {type(error).__name__}: {error}"

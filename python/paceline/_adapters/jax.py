"""JAX's processes and step annotation, and Orbax's manager of checkpoints."""

import os
import signal
import sys
import time
from contextlib import suppress
from types import SimpleNamespace
from weakref import WeakSet, ref

from .._hook import peers
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.protocol import Feature, News, Slot
from .._hook.steps import ANNOTATION, ENGINE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, Optional

_COORDINATOR_SECONDS, _STORE_MILLISECONDS = 1, 10_000
# A script that comes to its manager more rarely would keep a stop's signal waiting.
_QUICK_STEP_SECONDS = 10
_EVALUATIONS = ("eval", "test", "valid", "predict")


def _calls_compiled(frame: "Any") -> bool:
    """Such a call has no frame of its own, so this goes by what the line names."""
    import inspect
    import linecache
    import re

    file = frame.f_code.co_filename
    for called in re.findall(r"([\w.]+)\(", linecache.getline(file, frame.f_lineno)):
        name, *attributes = called.split(".")
        value = frame.f_locals.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)
        if type(value).__name__ in ("PjitFunction", "PmapFunction"):
            return True
    return str(file).endswith(("/jax/_src/stages.py", "/jax/_src/interpreters/pxla.py"))


def _awaits_device(thread: int) -> bool:
    """JAX keeps no record of its collectives, but a rank that waits has an unready result.

    On a CPU it waits in the call itself.
    """
    with suppress(Exception):
        if _calls_compiled(sys._current_frames()[thread]):
            return True
    for array in sys.modules["jax"].live_arrays():
        with suppress(Exception):
            if not array.is_deleted() and not array.is_ready():
                return True
    return False


class _Steps:
    """In the place of torch's groups: all processes are one, and each step is its collective."""

    def __init__(self, process: Process, size: int, waits: "Callable[[], bool]") -> None:
        self.waits = waits
        self.steps, backend = process.steps, sys.modules["jax"].default_backend()
        self.group = SimpleNamespace(ids={"gloo" if backend == "cpu" else "nccl": 1}, size=size)

    def form_anew(self) -> None:
        pass

    def raw(self) -> "Dict[str, bytes]":
        return {}

    def count(self) -> "Any":
        self.group.entered = int(self.steps.number)
        return [self.group]

    def describe(self, has_failed: bool) -> "Iterator[Dict[str, object]]":
        waits = self.waits()
        step = {
            "number": int(self.steps.number) + 1,
            "name": "step",
            "size": "",
            "is_unusual": False,
        }
        yield {
            "id": 1,
            "size": self.group.size,
            "entered": int(self.steps.number) + waits,
            "is_recorded": True,
            "is_gloo": False,
            "is_plain": False,
            "is_exchanging": waits,
            "open": [step] * waits,
        }


def watch(process: Process) -> None:
    """Once steps are seen, by which time the back end is up."""
    state, observer = sys.modules["jax._src.distributed"].global_state, process.observer
    if observer is not None and observer.awaits_device is None:
        waits = observer.awaits_device = lambda: _awaits_device(observer.trainer)
        if state.num_processes > 1 and not observer.has_groups:
            observer.join_groups(state.process_id, _Steps(process, state.num_processes, waits))


def _count(process: Process, counter: int, step: int) -> None:
    steps = process.steps
    if steps.counter < counter:
        steps.hand_to(counter)
        watch(process)
    if steps.counter == counter:
        process.stepped()
        steps.stepped(step)


def groups(patches: Patches, process: Process, module: "Any") -> None:
    def await_coordinator(*arguments: "Any", **options: "Any") -> None:
        """A process that dials too early would wait for a second or more."""
        import socket

        host, _, port = argument(arguments, options, 0, "address").rpartition(":")
        deadline = time.monotonic() + _COORDINATOR_SECONDS
        while time.monotonic() < deadline:
            try:
                return socket.create_connection(
                    (host.strip("[]"), port), _COORDINATOR_SECONDS
                ).close()
            except ConnectionRefusedError:
                time.sleep(0.005)
            except OSError:
                return

    def first(client: "Any", key: str, answer: str) -> str:
        with suppress(Exception):
            client.key_value_set(key, answer)
        return str(client.blocking_key_value_get(key, _STORE_MILLISECONDS))

    def joined(_: None, state: "Any", *__: object, **___: object) -> None:
        process.joined()
        process.steps.open()
        # From now on JAX takes SIGTERM for the notice of a preemption, and goes on.
        process.steps.page[Slot.IGNORES_SIGTERM] = state.preemption_sync_manager is not None
        if state.num_processes > 1:
            peers.other = (state.num_processes, lambda *it: first(state.client, *it))

    def handled(_: object, number: int, *__: object, **___: object) -> None:
        if number == signal.SIGTERM:
            process.steps.page[Slot.IGNORES_SIGTERM] = 0

    native = getattr(module, "_jax", None) or module.xla_extension
    patches.before(native, "get_distributed_runtime_client", await_coordinator)
    patches.after(module.State, "initialize", joined)
    patches.after(signal, "signal", handled)


def annotations(patches: Patches, process: Process, module: "Any") -> None:
    kind, steps, training = module.StepTraceAnnotation, process.steps, ""

    def made(_: None, annotation: "Any", *rest: "Any", **options: "Any") -> None:
        annotation._paceline = str(argument(rest, options, 0, "name")), options.get("step_num")

    def ended(_: object, annotation: "Any", error: object = None, *__: object) -> None:
        nonlocal training
        name, step = annotation._paceline
        # To read an array would wait for it.
        is_plain = isinstance(step, int) or type(step).__module__ == "numpy"
        if not (training or any(it in name.lower() for it in _EVALUATIONS)):
            training = name
        if name != training:
            steps.evaluated()
        elif error is None:
            _count(process, ANNOTATION, int(step) if is_plain else int(steps.number) + 1)

    patches.after(kind, "__init__", made)
    patches.after(kind, "__exit__", ended)


def waits(patches: Patches, process: Process, module: "Any") -> None:
    """Where a script waits for its result, it waits for the other processes too."""
    array, steps = module.array.ArrayImpl, process.steps
    patches.set(array, "_value", property(steps.timing_waits(array._value.fget)))  # type: ignore[arg-type]
    patches.set(array, "block_until_ready", steps.timing_waits(array.block_until_ready))
    if hasattr(module.xc, "batched_block_until_ready"):
        batched = steps.timing_waits(module.xc.batched_block_until_ready)
        patches.set(module.xc, "batched_block_until_ready", batched)


# Those that may write, and have not been closed.
_open: "WeakSet[Any]" = WeakSet()


def _obstacle(manager: "Any") -> str:
    """Why a save that the script has not planned could cost it one of its own."""
    policy = getattr(manager._options, "preservation_policy", None)
    if manager._options.best_fn or "Best" in repr(policy):
        return "Orbax keeps its best checkpoints, and would rank ours among them"
    return "the script has several managers of Orbax, which save together" * (len(_open) > 1)


class _Manager:
    """The one that the script asks at each step."""

    def __init__(self, process: Process, manager: object, step: int) -> None:
        self.process, self.step, self.asked_at = process, step, 0.0
        self.manager: Callable[[], Any] = ref(manager)
        self.is_counting = self.is_listening = self.is_wanted = False
        self.told = ""

    def is_superseded(self, step: int) -> bool:
        return self.manager() is None or (not self.is_counting and step > self.step + 1)

    def asked(self, manager: "Any", step: int) -> None:
        """It counts from the second call in a row, as other scripts come only to save."""
        process, took = self.process, time.monotonic() - self.asked_at
        self.asked_at += took
        self.is_counting |= step == self.step + 1
        self.step = step
        if self.is_counting:
            _count(process, ENGINE, step)
        is_quick = self.is_counting and took < _QUICK_STEP_SECONDS
        if not self.is_listening and is_quick and "PACELINE_HOOK_RESUME" in os.environ:
            self._listen(manager)
        if self.is_wanted:
            # The script has asked whether to save, and has not done so.
            process.requests.settle(None)
        self.is_wanted = self.is_listening and bool(process.requests.purpose_here())
        if self.is_wanted and _obstacle(manager):
            self.is_wanted = False
            process.requests.settle(None)

    def _listen(self, manager: "Any") -> None:
        why = _obstacle(manager)
        if not why:
            self.is_listening = True
            self.process.requests.listen(str(manager.directory), 0)
            self._make_no_periodic_saves()
        elif why != self.told:
            self.told = why
            self.process.agent.tell_of(Feature.SAVE_ON_REQUEST, why)
            self.process.agent.send(News.WARNS, f"--auto-resume adds no saves, as {why}")

    def _make_no_periodic_saves(self) -> None:
        """They would push the script's own out of its `max_to_keep`."""
        self.process.steps.page[Slot.SAVED_AT] = 0

    def saved(self, manager: "Any", step: int) -> None:
        requests = self.process.requests
        if self.is_wanted and step == self.step:
            self.is_wanted = False
            manager.wait_until_finished()
            requests.note_save(time.monotonic() - requests.began_at, 0)
            self._make_no_periodic_saves()
            requests.finish(step)

    def leave(self) -> None:
        if self.is_listening:
            self.process.requests.stop_listening()


def managers(patches: Patches, process: Process, module: "Any") -> None:
    kind, steps = module.CheckpointManager, process.steps
    followed: Optional[_Manager] = None

    def should_save(
        original: "Callable[..., object]", manager: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        nonlocal followed
        step, is_due = int(argument(rest, options, 0, "step")), original(manager, *rest, **options)
        if manager._options.read_only:
            return is_due
        if followed is None or followed.is_superseded(step):
            followed = _Manager(process, manager, step)
        if followed.manager() is not manager:
            return is_due
        if step != followed.step:
            followed.asked(manager, step)
        latest = manager.latest_step() if followed.is_wanted else None
        return is_due or (followed.is_wanted and (latest is None or latest < step))

    def save(
        original: "Callable[..., object]", manager: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        has_saved = original(manager, *rest, **options)
        if has_saved and followed is not None and followed.manager() is manager:
            followed.saved(manager, int(argument(rest, options, 0, "step")))
        return has_saved

    def finalize(
        original: "Callable[..., object]", *arguments: object, **options: object
    ) -> object:
        """That lasts until an asynchronous save is complete."""
        steps.page[Slot.JOINT_SAVES] += 1
        try:
            return original(*arguments, **options)
        finally:
            steps.page[Slot.JOINT_SAVES] -= 1

    def opened(_: None, manager: "Any", *__: object, **___: object) -> None:
        if not manager._options.read_only:
            _open.add(manager)

    def closed(_: None, manager: object, *__: object, **___: object) -> None:
        nonlocal followed
        _open.discard(manager)
        if followed is not None and followed.manager() is manager:
            followed.leave()
            followed = None

    patches.around(
        kind, "_should_save" if hasattr(kind, "_should_save") else "should_save", should_save
    )
    patches.around(kind, "save", save)
    patches.around(kind, "_finalize", finalize)
    patches.after(kind, "__init__", opened)
    patches.after(kind, "close", closed)


PATCHES = {
    "jax._src.distributed": groups,
    "jax._src.profiler": annotations,
    "jax._src.api": waits,
    "orbax.checkpoint.checkpoint_manager": managers,
}

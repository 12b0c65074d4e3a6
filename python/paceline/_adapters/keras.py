"""Keras's `fit` on any back end, and the groups of TensorFlow below it.

It gets no callback of ours, which would turn off its asynchronous dispatch.
"""

import os
import sys
from weakref import ref

from .._hook import listings, stacks
from .._hook.patching import Patches, argument
from .._hook.process import Process
from .._hook.protocol import News, Slot
from .._hook.steps import TRAINER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Optional

    from .._fit.run import Run


def groups(patches: Patches, process: Process, module: "Any") -> None:
    patches.after(module.Context, "enable_collective_ops", lambda *_, **__: process.joined())


def _watch_devices(process: Process) -> None:
    observer, keras = process.observer, sys.modules.get("keras.src.backend.config")
    backend = keras.backend() if keras else "tensorflow"
    if backend == "jax":
        from .jax import watch

        watch(process)
    elif backend == "tensorflow" and observer is not None:
        # In its own code a rank may wait for a TPU, or for other machines.
        observer.awaits_device = lambda: "/tensorflow/" in stacks.of_training(observer.trainer)[0]


class _Fit:
    """What the patches share."""

    def __init__(self) -> None:
        # The callbacks of the outermost `fit`, as a callback may train another model.
        self.callbacks: Callable[[], Any] = lambda: None
        # The steps before this epoch.
        self.before = 0
        # Under --auto-resume.
        self.run: Optional[Run] = None
        self.iterator: Callable[[], Any] = lambda: None


_fit = _Fit()


def callbacks(patches: Patches, process: Process, module: "Any") -> None:
    steps, kind = process.steps, module.CallbackList

    def train_begin(
        original: "Callable[..., object]", it: "Any", *rest: object, **options: object
    ) -> object:
        if _is_in_a_callback(module):
            return original(it, *rest, **options)
        _end_run()
        _fit.callbacks, _fit.before = ref(it), 0
        steps.hand_to(TRAINER)
        _watch_devices(process)
        steps.set_total((it.params.get("steps") or 0) * (it.params.get("epochs") or 0))
        if hasattr(_fit.iterator(), "_paceline"):
            from .._fit.run import Run

            _fit.run = Run.of(process, it, vars(_fit.iterator()).pop("_paceline"))
        result = original(it, *rest, **options)
        if _fit.run is not None:
            _fit.run.begin(_first_epoch())
        return result

    def epoch_begin(_: None, it: "Any", *rest: "Any", **options: "Any") -> None:
        if it is _fit.callbacks():
            epoch, each = argument(rest, options, 0, "epoch"), it.params.get("steps")
            if each:
                _fit.before = epoch * each
            elif _fit.run is not None and _fit.run.saved:
                _fit.before = _fit.run.saved["steps_before"]
            elif not steps.made:
                steps.page[Slot.IS_RELATIVE] = epoch > 0
            if _fit.run is not None:
                _fit.run.begin_epoch(epoch, _fit.before)

    def batch_begin(
        original: "Callable[..., object]", it: "Any", *rest: object, **options: object
    ) -> object:
        return None if _is_repeat(it) else original(it, *rest, **options)

    def batch_end(
        original: "Callable[..., object]", it: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        if _fit.run is not None and _is_repeat(it):
            _fit.run.restore()
            return None
        result = original(it, *rest, **options)
        if it is _fit.callbacks():
            step = _fit.before + argument(rest, options, 0, "batch") + 1
            process.stepped()
            steps.stepped(step)
            if _fit.run is not None:
                _fit.run.stepped(step)
        return result

    def epoch_end(_: None, it: "Any", *rest: "Any", **options: "Any") -> None:
        if it is _fit.callbacks():
            _fit.before = int(steps.number)
            steps.check_losses(argument(rest, options, 1, "logs") or {})

    def train_end(_: None, it: "Any", *__: object, **___: object) -> None:
        if it is _fit.callbacks():
            _fit.callbacks = lambda: None
            steps.hand_back()
            _end_run(is_finished=True)

    patches.around(kind, "on_train_begin", train_begin)
    patches.after(kind, "on_epoch_begin", epoch_begin)
    patches.around(kind, "on_train_batch_end", batch_end)
    patches.after(kind, "on_epoch_end", epoch_end)
    patches.after(kind, "on_train_end", train_end)
    for name in "on_test_batch_end", "on_predict_batch_end":
        patches.after(kind, name, steps.evaluated)
    if "PACELINE_HOOK_RESUME" in os.environ:
        patches.around(kind, "on_train_batch_begin", batch_begin)


def _is_in_a_callback(module: "Any") -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals is not vars(module):
        frame = frame.f_back
    return frame is not None


def _first_epoch() -> int:
    """That of the `fit` which is beginning."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "fit":
        frame = frame.f_back
    return int(frame.f_locals.get("initial_epoch", 0)) if frame else 0


def _is_repeat(callbacks: object) -> bool:
    return _fit.run is not None and callbacks is _fit.callbacks() and _fit.run.saved is not None


def _end_run(is_finished: bool = False) -> None:
    run, _fit.run = _fit.run, None
    if run is not None:
        run.end(is_finished)


def iterators(patches: Patches, process: Process, module: "Any") -> None:
    if "PACELINE_HOOK_RESUME" not in os.environ:
        return
    if not hasattr(module.EpochIterator, "_enumerate_iterator"):
        return process.agent.send(News.WARNS, "--auto-resume needs Keras 3.6 or later for `fit`")

    def made(_: None, iterator: object, *rest: object, **options: object) -> None:
        # There the data is kept alive no longer than it would be.
        vars(iterator)["_paceline"] = [argument(rest, options, *it) for it in enumerate("xy")]
        _fit.iterator = ref(iterator)

    def batches(original: "Callable[..., Any]", iterator: object) -> object:
        if _fit.run is not None and _fit.run.is_epoch_beginning:
            return _fit.run.batches(iterator, lambda: original(iterator))
        return original(iterator)

    patches.after(module.EpochIterator, "__init__", made)
    patches.around(module.EpochIterator, "_enumerate_iterator", batches)
    listings.hide(everywhere=True)


PATCHES = {
    "tensorflow.python.eager.context": groups,
    "keras.src.callbacks.callback_list": callbacks,
    "keras.src.trainers.epoch_iterator": iterators,
    "tf_keras.src.callbacks": callbacks,
}

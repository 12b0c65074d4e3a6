"""One call of `fit`, which saves at a batch's end when it is asked to.

A resume reads its way to the batch that was saved, and lets `fit` train on it once more, unseen by
the callbacks. Every variable then exists, on any back end, and gets its saved value.
"""

import os
import pickle
import posix
import sys
import time
from contextlib import suppress

from .._hook import peers
from .._hook.agent import checkpoint_dir
from .._hook.listings import KERAS, OURS
from .._hook.protocol import Feature, News
from . import identity, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Iterator, List, Optional

    from .._hook.process import Process

_VERSION = 1
# The weights with which each earlier `fit` ended. A script that resumes by itself skips some calls,
# so their number alone does not say which this is.
_earlier: "List[str]" = []


def _folder(callbacks: "Any") -> str:
    """Where the script keeps its own checkpoints, as that is most likely to outlive a pod."""
    backups = [getattr(it, "backup_dir", "") for it in callbacks.callbacks]
    files = [os.path.dirname(getattr(it, "filepath", None) or "") for it in callbacks.callbacks]
    folders = map(str, [checkpoint_dir(), *backups, *files])
    return os.path.abspath(
        next((it for it in folders if it and "://" not in it and "{" not in it), ".")
    )


def _is_alone(model: "Any") -> bool:
    strategy = getattr(model, "distribute_strategy", None)
    cluster = getattr(getattr(strategy, "cluster_resolver", None), "cluster_spec", lambda: None)()
    tasks = sum(map(len, cluster.as_dict().values())) if cluster else 1
    return tasks <= 1 and peers.world() == 1 and os.environ.get("WORLD_SIZE", "1") == "1"


class Run:
    def __init__(self, process: "Process", callbacks: "Any", inputs: object) -> None:
        self.process, self.callbacks = process, callbacks
        length = callbacks.params["epochs"], callbacks.params["steps"]
        settings = [len(_earlier), sys.argv, length, identity.of_training(callbacks.model)]
        contents = [_earlier, identity.of_script(), identity.of_data(inputs)]
        self.stem = os.path.join(_folder(callbacks), f"{KERAS}{identity.digest(settings)}-")
        self.path = f"{self.stem}{identity.digest(contents)}.ckpt"
        # The callbacks' data as they have begun, and the layers' settings after one batch.
        self.attributes: List[Dict[str, bytes]] = []
        self.layers: object = None
        # Until it is restored.
        self.saved: Optional[Dict[str, Any]] = None
        self.is_epoch_beginning = False
        # Where the first run began, and where the present epoch did, each with the random state.
        self.start: Any = None
        self.epoch, self.epoch_random = 0, state.randomness()
        # The steps before this epoch, and the calls of the training function in it.
        self.steps_before = self.calls = 0

    @classmethod
    def of(cls, process: "Process", callbacks: "Any", inputs: object) -> "Optional[Run]":
        """Before the callbacks begin."""
        if not _is_alone(callbacks.model):
            why = "Keras is saved only where one process trains"
            process.agent.tell_of(Feature.SAVE_ON_REQUEST, why)
            process.agent.send(
                News.WARNS, f"--auto-resume leaves this `fit` to the script, as {why}"
            )
            return None
        run = cls(process, callbacks, inputs)
        if os.path.exists(run.path):
            run._load()
        else:
            run._warn_of_others()
        return run

    def _warn_of_others(self) -> None:
        folder, stem = os.path.split(self.stem)
        with suppress(OSError):
            for name in sorted(it for it in posix.listdir(folder) if it.startswith(stem))[:1]:
                why = "the script, its data or the result of an earlier `fit` is not the same"
                text = f"this `fit` does not resume from {folder}/{name}, as {why}"
                self.process.agent.send(News.WARNS, text)

    def _load(self) -> None:
        try:
            with open(self.path, "rb") as file:
                saved = pickle.load(file)
            if saved["version"] != _VERSION:
                raise ValueError("a later release of Paceline has written it")
        except Exception as error:
            self._refuse(error)
        self.saved = saved
        for callback in self.callbacks.callbacks:
            if type(callback).__name__ == "CSVLogger":
                callback.append = True

    def _refuse(self, error: Exception) -> None:
        self.process.refuse(
            f"Keras cannot resume from {self.path}: {error}", "remove it to start over"
        )

    def begin(self, first_epoch: int) -> None:
        """After the callbacks have begun. One of them, or the script, may resume from later on."""
        model, self.attributes = self.callbacks.model, state.attributes(self.callbacks)
        if self.saved is not None and (model._initial_epoch or first_epoch) > self.saved["epoch"]:
            self.saved = None
        if self.saved is not None:
            state.restore_weights(model, self.saved["state"])
            self.start, model._initial_epoch = self.saved["start"], self.saved["epoch"]
        size = sum(it.dtype != "string" and 4 * _elements(it.shape) for it in model.weights)
        self.process.requests.listen(os.path.dirname(self.path), 3 * size)

    def begin_epoch(self, epoch: int, steps_before: int) -> None:
        if self.saved is not None:
            # A later `fit` must not begin there too.
            self.callbacks.model._initial_epoch = None
        self.epoch, self.steps_before, self.calls = epoch, steps_before, 0
        self.is_epoch_beginning = True

    def batches(self, iterator: "Any", begin: "Callable[[], Iterator[Any]]") -> "Iterator[Any]":
        """In place of an epoch's own, each of which ends with the iterator of the data."""
        self.is_epoch_beginning, self.epoch_random = False, state.randomness()
        self.start = self.start or (self.epoch, self.epoch_random)
        if self.saved is None:
            return begin()
        try:
            return self._skip(iterator, begin, self.saved)
        except Exception as error:
            self._refuse(error)
            raise

    def _skip(
        self, iterator: "Any", begin: "Callable[[], Iterator[Any]]", saved: "Dict[str, Any]"
    ) -> "Iterator[Any]":
        state.set_randomness(self.start[1])
        for _ in range(self.start[0], self.epoch):
            # A pass may shuffle by how many came before. Only an endless one must be read whole.
            is_own_pass = iterator.steps_per_epoch is None and iterator.num_batches
            with iterator.catch_stop_iteration():
                for place, call in enumerate(begin()):
                    if not (is_own_pass and place):
                        self._read(iterator, call[-1])
        self.epoch_random = saved["epoch_random"]
        if iterator.steps_per_epoch is None:
            state.set_randomness(self.epoch_random)
        calls = begin()
        for _, call in zip(range(saved["calls"] - 1), calls):
            self._read(iterator, call[-1])
        return calls

    def _read(self, iterator: "Any", data: "Iterator[object]") -> None:
        keras = sys.modules["keras"]
        utilities = sys.modules["keras.src.trainers.data_adapters.data_adapter_utils"]
        is_stacked = keras.backend.backend() == "jax" and hasattr(utilities, "super_batch_iterator")
        for _ in range(1 if is_stacked else iterator.steps_per_execution):
            next(data)
        self.process.steps.note_skip()

    def restore(self) -> None:
        saved, self.saved = self.saved or {}, None
        try:
            state.restore(self.callbacks, saved["state"])
        except Exception as error:
            self._refuse(error)
        self.calls = saved["calls"]
        self.process.resumes(saved["step"], is_declared=True)
        self.process.agent.send(
            News.SAYS, f"the training resumes from {self.path}, at step {saved['step']}"
        )

    def stepped(self, step: int) -> None:
        requests = self.process.requests
        self.calls += 1
        self.layers = self.layers or identity.settings(self.callbacks.model)
        if not requests.purpose_here():
            return
        try:
            has_saved = self._save(step)
        except Exception as error:
            self.process.agent.send(News.WARNS, f"cannot save {self.path}: {error}")
            has_saved = False
        if not has_saved:
            return requests.settle(None)
        requests.note_save(time.monotonic() - requests.began_at, os.path.getsize(self.path))
        requests.finish(step)

    def _save(self, step: int) -> bool:
        if identity.settings(self.callbacks.model) != self.layers:
            raise ValueError("a layer's settings have changed, which a resume would miss")
        found = state.capture(self.callbacks, self.attributes)
        # It would replace the last that is of any use.
        if any((it != it).any() for it in found["variables"]):
            self.process.steps.note_weights(False, step)
            return False
        place = {"epoch": self.epoch, "calls": self.calls, "steps_before": self.steps_before}
        random = {"start": self.start, "epoch_random": self.epoch_random}
        folder = os.path.dirname(self.path)
        draft = os.path.join(folder, f"{OURS}-{os.path.basename(self.path)}")
        os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                pickle.dump(
                    {"version": _VERSION, "step": step, "state": found, **place, **random}, file, 4
                )
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, self.path)
        finally:
            with suppress(OSError):
                os.remove(draft)
        return True

    def end(self, is_finished: bool) -> None:
        """A finished `fit` leaves nothing, so a rerun trains anew, as with BackupAndRestore."""
        self.process.requests.stop_listening()
        _earlier.append(identity.of_weights(self.callbacks.model))
        if is_finished:
            with suppress(OSError):
                os.remove(self.path)


def _elements(shape: "Any") -> int:
    return int(sys.modules["numpy"].prod(shape))

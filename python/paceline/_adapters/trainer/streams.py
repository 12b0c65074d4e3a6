"""A dataset with no length. Trainer would take every step so far for a part of the first pass."""

import os
from contextlib import ExitStack

import torch

from ..._hook import peers
from ..._hook.patching import until_closed
from ..._state import randomness, tensors
from ..._state.place import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, Optional

    from ..._state import Parts

_FILE, _VERSION = "paceline_stream.pt", 1


class Stream:
    def __init__(self, trainer: "Any") -> None:
        self.trainer = trainer
        self.loader: Any = None
        self.place: Optional[Place] = None
        # A callback may look into the loader too, which is no pass.
        self.passes, self.is_epoch_beginning = 0, False
        # The place in the checkpoint, until the first pass goes there.
        self.saved: Parts = {}

    def load(self, checkpoint: str) -> bool:
        """Whether that has a place in a stream. Trainer must then skip nothing by itself."""
        path = os.path.join(checkpoint, _FILE)
        if hasattr(self.trainer.train_dataset, "__len__") or not os.path.exists(path):
            return False
        content = torch.load(path)
        if content["version"] != _VERSION:
            raise ValueError(f"a later release of Paceline has written {path}")
        self.saved = tensors.unstored(content["parts"])
        self.passes = int(self.saved.pop("passes"))
        return True

    def save(self, checkpoint: str, parts: "Optional[Parts]") -> None:
        if self.loader is not None:
            content = {"version": _VERSION, "parts": tensors.stored(parts or self.parts())}
            torch.save(content, os.path.join(checkpoint, _FILE))

    def parts(self) -> "Parts":
        if self.loader is None:
            return {}
        return {**(self.place.parts() if self.place else self.saved), "passes": b"%d" % self.passes}

    def watch(self, patches: ExitStack) -> None:
        loader = self.trainer.callback_handler.train_dataloader
        try:
            len(loader)
        except TypeError:
            if hasattr(type(loader), "__iter__"):
                self.loader = loader
                until_closed(patches, type(loader), "__iter__", self._iterate)

    def _iterate(self, original: "Callable[[Any], Iterator[Any]]", loader: "Any") -> object:
        if loader is not self.loader or not self.is_epoch_beginning:
            return original(loader)
        self.is_epoch_beginning = False
        return self._pass(original)

    def _pass(self, begin: "Callable[[Any], Iterator[Any]]") -> "Iterator[Any]":
        saved, self.saved, has_given = self.saved, {}, False
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(self.passes)
        rows = self.trainer.args.train_batch_size * peers.world()
        place = self.place = Place(self.loader, rows, begin)
        if "place" in saved:
            # Only rank 0's position is kept, which is everyone's if it reads for all.
            is_everyones = peers.world() == 1 or type(self.loader).__name__.endswith("Dispatcher")
            random = randomness.capture()
            place.go_to({**saved, **({} if is_everyones else {"position": b""})})
            randomness.restore(random)
        try:
            for batch in place:
                has_given = True
                yield batch
        finally:
            self.passes, self.place = self.passes + 1, None
        if "place" in saved and not has_given:
            # Trainer would take an empty pass for the end of the data.
            yield from self._pass(begin)

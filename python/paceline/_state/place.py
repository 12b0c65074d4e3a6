"""One pass over a loader, which can go on from where an earlier process was.

It restores the random state that the pass began with, goes to the last batch that was used, and
reads that one again. Whatever the loader draws lazily, or reads ahead, is then as it was.
"""

import pickle
from collections import deque
from contextlib import contextmanager
from itertools import islice

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import randomness
from .rows import is_loader as is_dgls
from .tensors import from_bytes, to_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Deque, Iterator, List, Optional

    from . import Parts

_START = "start/"
_INNER = ("base_dataloader", "batch_sampler", "sampler")


class Rest:
    """Stands in for a sampler, so that the skipped batches are never loaded."""

    def __init__(self, sampler: "Any", count: int) -> None:
        self._sampler, self.count = sampler, count

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "Iterator[object]":
        # Lazily, as a loader may ask twice. Workers that persist keep it for the later epochs.
        count, self.count = self.count, 0
        yield from islice(self._sampler, count, None)


@contextmanager
def skipping(loader: "Any", count: int) -> "Iterator[Rest]":
    """An iterator that is made meanwhile begins after so many batches."""
    settings = vars(loader)
    name = "sampler" if settings["batch_sampler"] is None else "batch_sampler"
    sampler, rest = settings[name], Rest(settings[name], count)
    # That of workers that persist has the sampler itself.
    settings[name], loader._iterator = rest, None
    try:
        yield rest
    finally:
        settings[name] = sampler


def rows_of(loader: "Any", world: int) -> int:
    """In one batch of all ranks together. 1 for each rank stands for a size that is not known."""
    try:
        return int(loader.total_batch_size)
    except Exception:
        sampler = loader if is_dgls(loader) else getattr(loader, "batch_sampler", None)
        size = getattr(sampler, "batch_size", None)
        return world * (size if isinstance(size, int) else 1)


def _generators(thing: object, depth: int = 4) -> "List[Any]":
    values = getattr(thing, "__dict__", {})
    inner = (values.get(name) for name in _INNER if depth)
    own = [it for it in values.values() if isinstance(it, torch.Generator)]
    return own + [it for one in inner if one is not None for it in _generators(one, depth - 1)]


def _drops_a_buffer(source: object) -> bool:
    """The library `datasets` leaves the rows in a shuffle's buffer out of its state."""
    values = getattr(source, "__dict__", {})
    inner = [values.get("_ex_iterable"), values.get("ex_iterable"), *values.get("ex_iterables", ())]
    is_buffer = "BufferShuffled" in type(source).__name__
    return is_buffer or any(_drops_a_buffer(it) for it in inner if it is not None)


def _is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class Place:
    def __init__(
        self, loader: "Any", rows: int, begin: "Callable[[Any], Iterator[Any]]" = iter
    ) -> None:
        self.loader, self.rows, self.begin, self.count = loader, rows, begin, 0
        # Accelerate wraps the script's loader, and reads one batch ahead.
        self.base = getattr(loader, "__dict__", {}).get("base_dataloader", loader)
        self.batches: Optional[Iterator[Any]] = None
        self.keeper = self._find_keeper()
        is_ahead = self.base is not loader and self.keeper is not loader
        # The keeper's last few positions. The oldest is that before the last batch.
        self.positions: Deque[bytes] = deque([b""] * (2 + is_ahead), 2 + is_ahead)
        self.start = {_START + name: data for name, data in randomness.capture().items()}
        self.start[_START + "loader"] = pickle.dumps(
            (
                [to_bytes(it.get_state()) for it in _generators(loader)],
                getattr(loader, "iteration", None) if self.base is not loader else None,
                getattr(self.base, "_iterator", None) is not None,
            ),
            4,
        )

    def _find_keeper(self) -> "Any":
        """Whatever can say where the pass is, and go back there."""
        if _is_stateful(self.base):
            return self.loader
        stream: Any = getattr(self.base, "dataset", None)
        # Workers have copies of their own.
        is_here = isinstance(stream, IterableDataset) and getattr(self.base, "num_workers", 1) == 0
        return stream if is_here and _is_stateful(stream) and not _drops_a_buffer(stream) else None

    def is_surely_unfinished(self) -> bool:
        if is_dgls(self.loader):
            return bool(self.count < self.loader.expected_idxs)
        try:
            is_stream = isinstance(getattr(self.base, "dataset", self.base), IterableDataset)
            return not is_stream and self.count < len(self.loader)
        except TypeError:
            return False

    def __iter__(self) -> "Place":
        return self

    def _begin(self) -> "Iterator[Any]":
        if is_dgls(self.loader):
            # It shuffles the last pass's order, which a new process does not have.
            self.loader.data_idx = torch.arange(len(self.loader.dataset))
        return self.begin(self.loader)

    def __next__(self) -> "Any":
        if self.batches is None:
            self.batches = self._begin()
        batch = next(self.batches)
        self.count += 1
        if self.keeper is not None:
            try:
                self.positions.append(pickle.dumps(self.keeper.state_dict(), 4))
            except Exception:
                self.keeper = None
                self.positions.extend([b""] * 3)
        return batch

    def parts(self) -> "Parts":
        place = pickle.dumps((self.count, self.rows), 4)
        return {**self.start, "place": place, "position": self.positions[0]}

    def go_to(
        self, saved: "Parts", on_skip: "Callable[[], None]" = lambda: None, back: int = 0
    ) -> None:
        """Or so many batches before. It leaves the global random state wherever that takes it."""
        count, rows = pickle.loads(saved["place"])
        count, position = (
            max(0, count - back) * rows // self.rows,
            saved["position"] * (rows == self.rows and not back),
        )
        self.start = {name: data for name, data in saved.items() if name.startswith(_START)}
        is_indexed = isinstance(self.base, DataLoader) and not (
            isinstance(self.base.dataset, IterableDataset) or self.keeper is not None
        )
        if is_indexed:
            with skipping(self.base, 0) as rest:
                self._restore_start()
                self.count = rest.count = max(0, count - 1)
                self._read_until(count, on_skip)
            return
        self._restore_start()
        if is_dgls(self.loader):
            # The skipped batches are not sampled.
            self.batches, self.count = self._begin(), count
            self.loader.recv_idxs = count
            self.loader.current_pos = min(count * self.loader.batch_size, len(self.loader.dataset))
        if position and self.keeper is not None:
            self.keeper.load_state_dict(pickle.loads(position))
            self.count = count - 1
            self._read_until(count, on_skip)
            self.positions[0] = position
            # `datasets` would begin its next pass there too.
            if hasattr(self.keeper, "_starting_state_dict"):
                self.keeper._starting_state_dict = None
        self._read_until(count, on_skip)

    def _restore_start(self) -> None:
        generators, iteration, had_workers = pickle.loads(self.start[_START + "loader"])
        if had_workers and getattr(self.base, "persistent_workers", False):
            # Only their first start draws a seed.
            iter(self.base)
        for generator, state in zip(_generators(self.loader), generators):
            generator.set_state(from_bytes(state))
        if iteration is not None:
            self.loader.iteration = iteration
        randomness.restore({name[len(_START) :]: data for name, data in self.start.items()})

    def _read_until(self, count: int, on_skip: "Callable[[], None]") -> None:
        try:
            while self.count < count:
                next(self)
                on_skip()
        except StopIteration:
            raise ValueError(
                f"the checkpoint is {count} batches into the data, which now ends sooner"
            ) from None

"""Skips the batches that were used before a resume, which Lightning would use again."""

import sys
from itertools import islice

from ..._state.place import skipping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Optional


def _data() -> "Any":
    return sys.modules["torch.utils.data"]


def sampler_of(loader: "Any") -> "Any":
    data = _data()
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    batches = loader.batch_sampler
    return (
        loader.sampler
        if batches is None
        else batches.sampler
        if type(batches) is data.BatchSampler
        else batches
    )


def is_random(sampler: object) -> bool:
    data = _data()
    return type(sampler) in (
        data.RandomSampler,
        data.WeightedRandomSampler,
        data.SubsetRandomSampler,
    )


def generator_of(sampler: "Any") -> "Any":
    return sampler.generator or sys.modules["torch"].default_generator


def obstacle(loader: "Any", has_random_state: bool) -> "Optional[str]":
    """Why its order in an epoch cannot be had again."""
    data, sampler = _data(), sampler_of(loader)
    # Lightning's wrapper shards whatever the script's own sampler gives.
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        sampler = sampler.dataset._sampler
    if sampler is None:
        return "its dataset is a stream"
    is_fixed = type(sampler) in (data.SequentialSampler, data.DistributedSampler, range, list)
    if is_fixed or (is_random(sampler) and has_random_state):
        return None
    return f"its {type(sampler).__name__} may give another order"


def skip(fetcher: "Any", count: int) -> None:
    """Begins the epoch anew, after so many batches."""
    loaders = fetcher.combined_loader.flattened
    for loader in loaders:
        # Those of workers that persist have the sampler itself.
        loader._iterator = None
    if len(loaders) > 1:
        # The shorter ones may begin again within the epoch.
        iter(fetcher)
        next(islice(fetcher.iterator, count, count), None)
        return
    with skipping(loaders[0], count):
        iter(fetcher)

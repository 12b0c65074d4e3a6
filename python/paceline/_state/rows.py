"""What a DistDGL training keeps on its graph servers: embeddings, and their optimizer's state."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Optional


def tensors_of(thing: "Any") -> "Optional[Dict[str, Any]]":
    """Its DistTensors, by name. `None` for anything that is not DGL's."""
    dgl = sys.modules.get("dgl.distributed")
    if dgl is None:
        return None
    if isinstance(thing, (dgl.DistTensor, dgl.DistEmbedding)):
        return {"weight": getattr(thing, "weight", thing)}
    sparse = sys.modules.get("dgl.distributed.optim.pytorch.sparse_optim")
    if sparse is None or not isinstance(thing, sparse.DistSparseGradOptimizer):
        return None
    found = {}
    for place, embedding in enumerate(thing._params):
        states = thing._state[embedding.name]
        for index, state in enumerate(states if isinstance(states, tuple) else [states]):
            found[f"{place}/{index}"] = state
        found[f"{place}/weight"] = embedding.weight
    return found


def own_rows(tensor: "Any") -> "Any":
    """This trainer's share of its machine's rows, in their shared memory."""
    trainers, place = (int(os.environ.get(it, 0)) for it in ("LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    return tensor.local_partition.tensor_split(max(1, trainers))[place]


def is_loader(loader: object) -> bool:
    module = sys.modules.get("dgl.distributed.dist_dataloader")
    return module is not None and isinstance(loader, module.DistDataLoader)

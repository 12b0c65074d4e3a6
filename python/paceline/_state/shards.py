"""Writes sharded state with DCP in the background. The training waits only for a copy in memory."""

import torch

from .tensors import size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict


class ShardWriter:
    def __init__(self) -> None:
        self.group: Any = None
        self.future: Any = None

    def write(self, state: "Dict[str, Any]", folder: object, spare_bytes: float) -> None:
        """All ranks call it. One with too few `spare_bytes` makes no copy; 0 is unknown."""
        from torch.distributed.checkpoint import state_dict_saver as saver
        from torch.utils._pytree import tree_leaves

        self.wait()
        # The save's collectives run beside the training's.
        self.group = self.group or torch.distributed.new_group(backend="gloo")
        tensors = filter(torch.is_tensor, tree_leaves(state))
        size = sum(size_of(getattr(it, "_local_tensor", it)) for it in tensors)
        if 0 < spare_bytes < 2 * size:
            saver.save(state, checkpoint_id=folder, process_group=self.group)
        else:
            self.future = saver.async_save(state, checkpoint_id=folder, process_group=self.group)

    def is_writing(self) -> bool:
        return self.future is not None and not self.future.done()

    def wait(self) -> None:
        """Raises what the write has raised."""
        future, self.future = self.future, None
        if future is not None:
            future.result()

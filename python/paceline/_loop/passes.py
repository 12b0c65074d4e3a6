"""The passes over loaders that are under way, and those that a checkpoint had.

Several may be open at once, as under `zip`. Each has the lowest slot that was free as it began.
"""

from .._hook import peers
from .._state import randomness
from .._state.place import Place, rows_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional

    from .._state import Parts

_EPOCH = "epoch"


def _under(prefix: object, parts: "Parts") -> "Parts":
    split = ((name.partition("/"), data) for name, data in parts.items())
    return {name: data for (own, _, name), data in split if own == str(prefix)}


class Passes:
    def __init__(self, record: "Dict[str, Any]", saved: "Parts") -> None:
        self.open: Dict[int, Place] = {}
        # By slot, the passes that have begun in this epoch.
        self.begun: Dict[int, int] = {}
        # The same for the checkpoint, with its parts, until a pass has gone there.
        self.awaited: Dict[int, int] = {
            slot: count
            for slot, count in enumerate(record.get("passes", ()))
            if count and (slot == 0 or _under(slot, saved))
        }
        self.saved, self.epoch_start = saved, _under(_EPOCH, saved)
        # The batches that the script reads before it needs them.
        self.ahead: int = record.get("ahead", 0)

    def begin_epoch(self, is_resumed: bool) -> None:
        """The script may shuffle at an epoch's top, so a resume has the same random state there."""
        self.begun = {}
        if is_resumed and self.epoch_start:
            randomness.restore(self.epoch_start)
        else:
            self.epoch_start = randomness.capture()

    def end_epoch(self) -> None:
        self.begun, self.awaited, self.epoch_start = {}, {}, {}

    def take_slot(self, is_stepping: bool) -> "Optional[int]":
        """`None` for a pass that the checkpoint has behind it."""
        slot = next(it for it in range(len(self.open) + 1) if it not in self.open)
        if slot == 0 and not is_stepping:
            self.begun = {0: self.begun.get(0, 0)}
        self.begun[slot] = self.begun.get(slot, 0) + 1
        return slot if self.begun[slot] >= self.awaited.get(slot, 0) else None

    def begin(self, slot: int, loader: "Any", on_skip: "Callable[[], None]") -> "Optional[Place]":
        """`None` if the checkpoint was made as this pass had ended."""
        place = Place(loader, rows_of(loader, peers.world()))
        if self.awaited.pop(slot, 0):
            saved, random = _under(slot, self.saved), randomness.capture()
            if not saved:
                return None
            place.go_to(saved, on_skip, self.ahead * (slot == 0))
            randomness.restore(random)
        self.open[slot] = place
        return place

    def counts(self) -> "List[int]":
        counts = {**self.begun, **self.awaited}
        return [counts.get(it, 0) for it in range(max(counts, default=-1) + 1)]

    def parts(self) -> "Parts":
        groups: Dict[object, Parts] = {it: _under(it, self.saved) for it in self.awaited}
        groups.update({slot: place.parts() for slot, place in self.open.items()})
        groups[_EPOCH] = self.epoch_start
        return {f"{prefix}/{it}": own[it] for prefix, own in groups.items() for it in own}

"""Times a rank's own work on its GPU in some of its steps, with events that it never waits for.

The clock stands still wherever the GPU's stream waits for other ranks.
"""

from collections import deque
from weakref import WeakSet

from .protocol import Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Deque, List

# Quick steps are timed now and then, and slow ones always.
_STEPS_BETWEEN, _SLOW_SECONDS = 8, 0.2
_EVENTS_AT_MOST, _STEPS_PENDING = 4096, 8
_KEPT = Slot.TIMINGS - Slot.GPU_TIMINGS


class GpuClock:
    def __init__(self, cuda: "Any", device: "Any", on_error: "Callable[[Exception], None]") -> None:
        self.cuda, self.device, self.on_error = cuda, device, on_error
        # Of the step being timed, starts and stops in turn. It is empty in any other step.
        self.events: List[Any] = []
        self.pending: Deque[List[Any]] = deque(maxlen=_STEPS_PENDING)
        self.count, self.is_held, self.is_broken = 0, False, False
        # FSDP2's groups of weights. Their backward pass waits in too many places to be timed.
        self.sharded: WeakSet[Any] = WeakSet()

    def _mark(self) -> None:
        try:
            if self.cuda.is_current_stream_capturing() or len(self.events) > _EVENTS_AT_MOST:
                self.events = []
            else:
                event = self.cuda.Event(enable_timing=True)
                event.record(self.cuda.current_stream(self.device))
                self.events.append(event)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.events, self.is_broken = [], True
        self.on_error(error)

    def pause(self) -> None:
        if len(self.events) % 2:
            self._mark()

    def resume(self) -> None:
        if self.events and len(self.events) % 2 == 0 and not self.is_held:
            self._mark()

    def backward(self) -> None:
        if self.sharded:
            self.pause()
            self.is_held = True

    def stepped(self, page: "memoryview[float]", made: int, took: float) -> None:
        """All ranks time the same steps."""
        is_due = made % _STEPS_BETWEEN == 0 or took > _SLOW_SECONDS
        if self.is_broken or not (is_due or self.events):
            return
        try:
            self.pause()
            if self.events:
                self.pending.append(self.events)
            self.events, self.is_held = [], False
            if not self.cuda.is_current_stream_capturing():
                self._collect(page)
            for group in list(self.sharded):
                vars(group).pop("wait_for_unshard", None)
                if is_due:
                    group.wait_for_unshard = self._pausing(group.wait_for_unshard)
            if is_due:
                self._mark()
        except Exception as error:
            self._give_up(error)

    def _pausing(self, wait: "Callable[..., object]") -> "Callable[..., object]":
        def paused(*arguments: object, **options: object) -> object:
            self.pause()
            result = wait(*arguments, **options)
            self.resume()
            return result

        return paused

    def _collect(self, page: "memoryview[float]") -> None:
        while self.pending and all(it.query() for it in self.pending[0]):
            events = self.pending.popleft()
            spans = zip(events[::2], events[1::2])
            place, self.count = Slot.GPU_TIMINGS + self.count % _KEPT, self.count + 1
            page[place] = sum(start.elapsed_time(stop) for start, stop in spans) / 1000

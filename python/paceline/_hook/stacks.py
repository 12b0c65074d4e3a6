"""Where this process's threads are."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, List, Tuple

_FRAMES_KEPT = 256
_OURS = os.path.dirname(os.path.dirname(__file__))
# Where a thread waits for another.
_WAITS = ("/threading.py:", "/queue.py:", "/selectors.py:", "/concurrent/futures/", "/asyncio/")
# Where a thread makes data.
_DATA = (" in __iter__", " in __next__", " in __getitem__", " in __getitems__", " in _generate")
# A DataLoader that waits there waits for another process.
_WORKERS = " in _try_get_data"
# These call Python on threads of their own: for a backward pass on a GPU, or for a dataset.
_ENGINES = ("/torch/autograd/", "/tensorflow/python/eager/execute")


def _is_librarys(file: str) -> bool:
    return "/lib/python" in file or "-packages/" in file or file.startswith(("<", _OURS))


def _outwards(frame: "Any") -> "Iterator[Any]":
    for _ in range(_FRAMES_KEPT):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _from(frame: "Any") -> "List[str]":
    return [
        f"{it.f_code.co_filename}:{it.f_lineno} in {it.f_code.co_name}" for it in _outwards(frame)
    ]


def _held(top: "Any") -> "Iterator[object]":
    """What a thread's functions name, and the attributes of their first arguments."""
    for frame in _outwards(top):
        own, code = dict(frame.f_locals), frame.f_code
        first = own.get(code.co_varnames[0]) if code.co_argcount else None
        named = [*own.values(), *map(frame.f_globals.get, code.co_names)]
        yield from (
            it for it in [*named, *getattr(first, "__dict__", {}).values()] if it is not None
        )


def own_lines() -> "Tuple[str, ...]":
    """The script's own in this thread, innermost first, or else the outermost of all."""
    frames = _from(sys._getframe(1))
    return tuple(it for it in frames if not _is_librarys(it)) or (frames[-1],)


def own_line() -> str:
    return own_lines()[0]


def of_thread(thread: int) -> "List[str]":
    return _from(sys._current_frames().get(thread))


def is_joining(frames: "List[str]") -> bool:
    """Whether the script has ended, and Python waits for its threads."""
    return bool(frames) and "/threading.py:" in frames[-1] and frames[-1].endswith(" _shutdown")


def _waits(frames: "List[str]") -> bool:
    return any(it in frames[0] for it in _WAITS)


def _loads(frames: "List[str]") -> bool:
    return any(mark in it for it in frames for mark in _DATA)


def of_training(trainer: int) -> "List[str]":
    """Innermost first. They go on into a thread that the trainer's waits for, if one shows."""
    tops = sys._current_frames()
    threads = {thread: _from(frame) for thread, frame in tops.items()}
    frames = threads.pop(trainer, [])
    others = [it for it in threads.values() if it and not it[-1].startswith(_OURS)]
    if is_joining(frames):
        awaited = [it.ident for it in sys.modules["threading"].enumerate() if not it.daemon]
        stacks = [threads[it] for it in awaited if threads.get(it)]
        return min(stacks, key=lambda it: "/threading.py:" in it[0], default=[]) + frames
    if frames and any(it in frames[0] for it in _ENGINES):
        # Their threads are not Python's, so they begin in a function that the engine calls.
        stacks = [it for it in others if "/threading.py:" not in it[-1] and not _waits(it)]
    elif frames and _waits(frames) and _loads(frames) and not any(_WORKERS in it for it in frames):
        # One that has the queue or the future that is waited on, or else one that makes data.
        waiting = (it for it in _outwards(tops[trainer]) if _waits(_from(it)))
        waited_on = {id(it.f_locals.get("self")) for it in waiting}
        own = {
            it: its
            for it, its in threads.items()
            if its in others and not all(map(_is_librarys, its))
        }
        holders = [
            its for it, its in own.items() if not waited_on.isdisjoint(map(id, _held(tops[it])))
        ]
        stacks = sorted(holders or filter(_loads, own.values()), key=_waits)
    else:
        stacks = []
    return (stacks[0] if stacks else []) + frames

"""Where this process's threads are."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List

_FRAMES_KEPT = 256
_OURS = os.path.dirname(os.path.dirname(__file__))
# Where a thread waits for another.
_WAITS = ("/threading.py:", "/queue.py:", "/selectors.py:", "/concurrent/futures/", "/asyncio/")
# What a thread does for the training: it makes its data, or runs its backward pass on a GPU.
_DATA = (" in __iter__", " in __next__", " in __getitem__", " in __getitems__", " in _generate")
# A DataLoader that waits there waits for another process.
_WORKERS = " in _try_get_data"
_BACKWARD = "/torch/autograd/"


def _is_librarys(file: str) -> bool:
    return "/lib/python" in file or "-packages/" in file or file.startswith(("<", _OURS))


def _from(frame: "Any") -> "List[str]":
    frames: List[str] = []
    while frame is not None and len(frames) < _FRAMES_KEPT:
        frames.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return frames


def own_line() -> str:
    """The innermost of the script's own in this thread, or else the outermost of all."""
    frames = _from(sys._getframe(1))
    return next((it for it in frames if not _is_librarys(it)), frames[-1])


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
    threads = {thread: _from(frame) for thread, frame in sys._current_frames().items()}
    frames = threads.pop(trainer, [])
    others = [it for it in threads.values() if it and not it[-1].startswith(_OURS)]
    if is_joining(frames):
        awaited = [it.ident for it in sys.modules["threading"].enumerate() if not it.daemon]
        stacks = [threads[it] for it in awaited if threads.get(it)]
        return min(stacks, key=lambda it: "/threading.py:" in it[0], default=[]) + frames
    if frames and _BACKWARD in frames[0]:
        # Autograd's threads are not Python's, so they begin in a function that it calls.
        stacks = [it for it in others if "/threading.py:" not in it[-1] and not _waits(it)]
    elif frames and _waits(frames) and _loads(frames) and not any(_WORKERS in it for it in frames):
        # One that runs the script's own code, and then one that makes data, and then a busy one.
        own = [it for it in others if not all(map(_is_librarys, it))]
        stacks = [it for it in own if _loads(it) or not _waits(it)]
        stacks.sort(key=lambda it: (not _loads(it), _waits(it)))
    else:
        stacks = []
    return (stacks[0] if stacks else []) + frames

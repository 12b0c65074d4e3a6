"""Whether an exit may skip the garbage collector, whose walks over the libraries take a second.

An object in a cycle is then never finalized, and a file that it holds is never flushed.
"""

import fcntl
import gc
import io
import os
import stat
from contextlib import suppress
from types import GeneratorType

from .import_log import is_installed


def _writes_a_file(number: int, own_folder: str) -> bool:
    with suppress(OSError):
        file, mode = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
        if stat.S_ISREG(file.st_mode) and file.st_nlink and mode != os.O_RDONLY:
            path = os.readlink(f"/proc/self/fd/{number}")
            return not path.startswith((f"{own_folder}/", "/dev/shm/paceline-"))
    return False


def _has_work_left(thing: object) -> bool:
    """A stream may lead to a pipe or a socket, and a generator may have a `finally` to run."""
    if type(thing) is io.BufferedWriter:
        with suppress(OSError, ValueError):
            return thing.fileno() > 2
    if type(thing) is GeneratorType:
        return thing.gi_frame is not None and not is_installed(thing.gi_code.co_filename)
    return False


def _has_the_users_finalizer(kind: type) -> bool:
    codes = (getattr(vars(it).get("__del__"), "__code__", None) for it in kind.__mro__)
    return any(code is not None and not is_installed(code.co_filename) for code in codes)


def needs_collecting(own_folder: str) -> bool:
    """Ask after the exit handlers, which may close some files."""
    # Python flushes the first three by itself.
    numbers = [it for it in map(int, os.listdir("/proc/self/fd")) if it > 2]
    if any(_writes_a_file(it, os.path.realpath(own_folder)) for it in numbers):
        return True
    objects = gc.get_objects()
    kinds = {id(it): it for it in map(type, objects)}
    return any(map(_has_work_left, objects)) or any(map(_has_the_users_finalizer, kinds.values()))

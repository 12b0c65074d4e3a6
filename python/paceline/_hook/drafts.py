"""Writing a file under another name, where the script cannot tell that afterwards."""

import errno
import os
import shutil
import stat
from contextlib import suppress

from .listings import OURS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional

# The next file may be a little larger.
_GROWTH = 1.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# Our own calls are not the script's, and see our own files.
rename = getattr(os.rename, "original", os.rename)
listdir = getattr(os.listdir, "original", os.listdir)


def name_for(name: str, link: str, facts: str) -> str:
    """torch writes into a file what its name has between the last backslash and the last dot."""
    stem = (link.rpartition("/")[2] or name).rsplit(".", 1)[0]
    return f"{OURS}-{facts}_{f'={name}' if link else name[len(stem) :]}\\{stem}.part"


def has_room(folder: str, size: int) -> bool:
    disk = os.statvfs(folder)
    return disk.f_blocks == 0 or disk.f_bavail * disk.f_frsize >= size * _GROWTH


def _attributes(path: str) -> "Dict[str, bytes]":
    try:
        return {it: os.getxattr(path, it) for it in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def create_like(draft: str, path: str, old: os.stat_result) -> "Optional[str]":
    """Makes an empty draft, dated 1970, that can pass for the old file. Else it says why not."""
    try:
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(old.st_mode))
        try:
            new = os.fstat(file)
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                os.fchown(file, old.st_uid, old.st_gid)
            if new.st_mode != old.st_mode:
                os.fchmod(file, stat.S_IMODE(old.st_mode))
            os.utime(file, ns=(0, 0))
        finally:
            os.close(file)
        if new.st_dev == old.st_dev and _attributes(draft) == _attributes(path):
            return None
    except OSError:
        pass
    discard(draft)
    return "no file with its owner, its group and its attributes can be made beside it"


def was_opened(draft: str) -> bool:
    return os.path.exists(draft) and os.path.getmtime(draft) != 0


def ran_out_of_room(draft: str, error: BaseException) -> bool:
    """torch.save does not say why a write failed, so this tries another."""
    if any(os.strerror(it) in str(error) for it in _NO_ROOM):
        return True
    try:
        with open(draft, "r+b") as file:
            before = os.fstat(file.fileno())
            try:
                os.posix_fallocate(file.fileno(), before.st_size, 1 << 16)
            finally:
                file.truncate(before.st_size)
                os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError as refusal:
        return refusal.errno in _NO_ROOM
    return False


def copy(source: str, to: str) -> None:
    """Whole or not at all. The agent removes what a kill leaves, as it does a call's note."""
    folder, name = os.path.split(to)
    part = f"{folder}/{name.replace('_held_', '_begun_', 1)}.{os.urandom(4).hex()}"
    try:
        rename(shutil.copy2(source, part), to)
    finally:
        discard(part)


def discard(path: str, folder: "Optional[int]" = None) -> None:
    """For a file of ours, which the script or another rank may have removed."""
    with suppress(OSError):
        os.remove(path, dir_fd=folder)

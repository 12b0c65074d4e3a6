"""Writing a file under another name, where the script cannot tell that afterwards."""

import errno
import os
import shutil
import stat
from contextlib import suppress

from .listings import OURS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional, Tuple

# The next file may be a little larger.
_GROWTH = 1.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NOT_OFFERED = (errno.ENOSYS, errno.ENOTSUP)
_SECOND = 1_000_000_000

# Our own calls are not the script's, and see our own files.
rename = getattr(os.rename, "original", os.rename)
listdir = getattr(os.listdir, "original", os.listdir)


def name_for(name: str, link: str, facts: str) -> str:
    """torch writes into a file what its name has between the last backslash and the last dot."""
    stem = (link.rpartition("/")[2] or name).rsplit(".", 1)[0]
    return f"{OURS}-{facts}_{f'={name}' if link else name[len(stem) :]}\\{stem}.part"


def remove_stub(draft: str) -> None:
    """Some stores, such as SeaweedFS, take the backslash for a slash, and keep that folder."""
    parent, _, name = draft.rpartition("/")
    while "\\" in name:
        name = name.rpartition("\\")[0]
        with suppress(OSError):
            os.rmdir(parent + "/" + name.replace("\\", "/"))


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
            with suppress(OSError):
                os.utime(file, ns=(0, 0))
            # A mounted bucket may have ignored any of that.
            new = os.fstat(file)
        finally:
            os.close(file)
        own, its = ((it.st_dev, it.st_mode, it.st_uid, it.st_gid) for it in (new, old))
        if own == its and _attributes(draft) == _attributes(path):
            return None
    except OSError:
        pass
    discard(draft)
    return "no file with its owner, its group and its attributes can be made beside it"


def stamp(draft: str) -> "Optional[Tuple[int, int]]":
    """It changes when the writer opens the draft, or at least when it writes."""
    try:
        file = os.stat(draft)
    except OSError:
        return None
    return file.st_size, file.st_mtime_ns


def date_apart(path: str, was: "Optional[int]") -> None:
    """The agent tells a file from the one before by its date, which may be in whole seconds."""
    if was is not None and was % _SECOND == 0:
        with suppress(OSError):
            if os.stat(path).st_mtime_ns == was:
                os.utime(path, ns=(was + _SECOND, was + _SECOND))


def is_not_offered(error: OSError) -> bool:
    return error.errno in _NOT_OFFERED


def is_on_fuse(path: str) -> bool:
    """There, a replaced file that is still open is lost, or shows as `.fuse_hidden`."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        device = os.stat(path).st_dev
        number = f"{os.major(device)}:{os.minor(device)}".encode()
        return any(it.split()[2] == number and b" - fuse" in it for it in mounts)
    return False


def link_or_move(path: str, held: str) -> None:
    """For a file that is about to be replaced. Only a link leaves no moment without its name."""
    try:
        os.link(path, held)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        rename(path, held)


def ran_out_of_room(draft: str, error: BaseException) -> bool:
    """torch.save does not say why a write failed, so this tries another."""
    if any(os.strerror(it) in str(error) for it in _NO_ROOM):
        return True
    # A mounted bucket is never full, and may not take back what this adds.
    if is_on_fuse(draft):
        return False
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
        shutil.copyfile(source, part)
        with suppress(OSError):
            shutil.copystat(source, part)
        rename(part, to)
    finally:
        discard(part)


def discard(path: str, folder: "Optional[int]" = None) -> None:
    """For a file of ours, which the script or another rank may have removed."""
    with suppress(OSError):
        os.remove(path, dir_fd=folder)

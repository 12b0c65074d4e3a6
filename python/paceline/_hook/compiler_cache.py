"""What Inductor and Triton have compiled, in a file beside the checkpoints.

It goes wherever they go, so a new machine need not compile again. Loading either runs code.
"""

import getpass
import glob
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zlib
from contextlib import suppress

from . import drafts
from .agent import Agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Iterator, Set, Tuple

_NAME = "paceline-compiled-"
# Only a compilation needs these, and the headers are larger than all the rest.
_LEFT_OUT = ("locks", "precompiled_headers")
_MOST_BYTES = 2 << 30


def _roots() -> "Dict[str, str]":
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    inductor = os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual)
    triton = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")
    is_inside = os.path.abspath(triton).startswith(f"{inductor}/")
    return {"inductor": inductor, **({} if is_inside else {"triton": triton})}


def _path(folder: str) -> str:
    """Inductor builds for the very CPU that it runs on."""
    with open("/proc/cpuinfo") as file:
        abilities = next((it for it in file if it.startswith(("flags", "Features"))), "")
    kind = zlib.crc32(f"{sys.modules['torch'].__version__} {abilities}".encode())
    return os.path.join(folder, f"{_NAME}{kind:08x}.tar")


class CompilerCache:
    def __init__(self, agent: Agent, folder: str) -> None:
        self.agent, self.folder = agent, folder
        self.packed: Set[str] = set()
        try:
            if glob.glob(f"{glob.escape(folder)}/{_NAME}*") and os.path.exists(_path(folder)):
                self._unpack()
        except Exception as error:
            agent.give_up("take over the compiler's cache", error)

    def _unpack(self) -> None:
        roots = _roots()
        with tarfile.open(_path(self.folder)) as archive:
            for member in archive:
                root, _, name = os.path.normpath(member.name).partition("/")
                self.packed.add(member.name)
                path = os.path.join(roots.get(root, ""), name)
                if member.isfile() and root in roots and not os.path.lexists(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    # Another rank may look for it meanwhile.
                    with open(f"{path}.{os.getpid()}.tmp", "wb") as draft:
                        shutil.copyfileobj(archive.extractfile(member), draft)  # type: ignore[arg-type]
                    os.chmod(draft.name, member.mode & 0o755)
                    drafts.rename(draft.name, path)

    def _files(self) -> "Iterator[Tuple[str, str]]":
        """Those of this run. The folders may hold years of other jobs' too."""
        since = os.path.getmtime(os.path.join(self.agent.folder, "python", "sitecustomize.py"))
        for root, top in _roots().items():
            for folder, inner, names in os.walk(top):
                inner[:] = [it for it in inner if it not in _LEFT_OUT]
                for path in (os.path.join(folder, it) for it in names if not it.endswith(".tmp")):
                    name = f"{root}/{os.path.relpath(path, top)}"
                    with suppress(OSError):
                        if name in self.packed or os.path.getmtime(path) >= since:
                            yield name, path

    def pack(self) -> None:
        """On one rank, as a save begins."""
        if "torch._inductor.codecache" not in sys.modules and "triton" not in sys.modules:
            return
        path = _path(self.folder)
        draft = os.path.join(self.folder, f".{os.path.basename(path)}.tmp")
        try:
            files = dict(self._files())
            if (
                files.keys() <= self.packed
                or sum(map(os.path.getsize, files.values())) > _MOST_BYTES
            ):
                return
            os.makedirs(self.folder, exist_ok=True)
            with tarfile.open(draft, "w") as archive:
                for name, source in files.items():
                    archive.add(source, name)
            drafts.rename(draft, path)
            self.packed = set(files)
        except Exception as error:
            drafts.discard(draft)
            self.agent.give_up("hand over the compiler's cache", error)

    def remove(self) -> None:
        """When the training has finished."""
        for path in glob.glob(f"{glob.escape(self.folder)}/{_NAME}????????.tar"):
            drafts.discard(path)

"""Under --warm: notes what a rank imports, and what the script sets between its imports.

A parked interpreter does the same in that order. Each line of the file is a Python literal.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable, Iterator, List, Optional, Tuple

    Entry = Tuple[Any, ...]

IMPORT, SET, PATH = "import", "set", "path"
# From there on the rank could not start again by itself.
COMMITTED = "committed"
_MOST_ENTRIES = 50_000
_STANDARD = os.path.dirname(os.__file__) + "/"


def is_installed(file: str) -> bool:
    """Not the user's own code, which an editable package is too."""
    return (
        "/site-packages/" in file
        or "/dist-packages/" in file
        or file.startswith(("<frozen", _STANDARD))
    )


def _frames(frame: "Optional[FrameType]") -> "Iterator[FrameType]":
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_a_librarys_import(frame: "FrameType") -> bool:
    for it in _frames(frame):
        if it.f_code.co_name == "<module>":
            return it.f_globals.get("__name__") != "__main__" and is_installed(
                it.f_code.co_filename
            )
    return False


class ImportLog:
    """A finder that finds nothing."""

    def __init__(self, path: str, is_new: bool) -> None:
        self.path, self.pid, self.room = path, os.getpid(), _MOST_ENTRIES
        self.sys_path: List[str] = []
        # A warm start checks the script's changes, and adds only its further imports.
        self.is_new = is_new
        self.on_change: Optional[Callable[[str, Optional[str]], None]] = None
        self.on_commit: Optional[Callable[[], None]] = None
        self.is_committed = False
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC * is_new, 0o600))
        sys.meta_path.insert(0, self)
        kind = type(os.environ)
        put, remove = kind.__setitem__, kind.__delitem__

        def putting(environ: "os._Environ[Any]", name: "Any", value: "Any") -> None:
            self._changing(environ, name, value)
            put(environ, name, value)

        def removing(environ: "os._Environ[Any]", name: "Any") -> None:
            self._changing(environ, name, None)
            remove(environ, name)

        for name, method in [("__setitem__", putting), ("__delitem__", removing)]:
            setattr(kind, name, method)

    def _note(self, *entry: object) -> None:
        self.room -= 1
        if self.room > 0 and os.getpid() == self.pid:
            try:
                append(self.path, [entry])
            except OSError:
                pass

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        importing = (
            it for it in _frames(sys._getframe(1)) if it.f_code.co_name == "_find_and_load_unlocked"
        )
        # Libraries also ask what is there, and import none of it.
        if getattr(next(importing, None), "f_locals", {}).get("name") == name:
            if sys.path != self.sys_path:
                self.sys_path = list(sys.path)
                self._note(PATH, [it for it in sys.path if isinstance(it, str)])
            self._note(IMPORT, name)

    def _changing(self, environ: object, name: object, value: object) -> None:
        is_text = isinstance(name, str) and isinstance(value, (str, type(None)))
        if not is_text or environ is not os.environ or os.getpid() != self.pid:
            return
        if os.environ.get(str(name)) != value and not _is_a_librarys_import(sys._getframe(1)):
            if self.is_new:
                self._note(SET, name, value)
            if self.on_change is not None and not self.is_committed:
                self.on_change(str(name), None if value is None else str(value))

    def commit(self) -> None:
        if not self.is_committed and os.getpid() == self.pid:
            self.is_committed = True
            if self.on_commit is not None:
                self.on_commit()
            self._note(COMMITTED)


def append(path: str, entries: "List[Entry]") -> int:
    """Gives where the next will begin."""
    with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(ascii(it) + "\n" for it in entries)
        return file.tell()


def read(path: str, offset: int) -> "Tuple[List[Entry], int]":
    """The entries from there on, and where the next will begin."""
    from ast import literal_eval

    try:
        with open(path, "rb") as file:
            file.seek(offset)
            whole, end, _ = file.read().rpartition(b"\n")
    except OSError:
        return [], offset
    return [literal_eval(line) for line in whole.decode().splitlines()], offset + len(whole + end)


def guess(script: str, folder: str, seen: "List[str]") -> "Iterator[Entry]":
    """For a spare, which has run nothing: from the top level of the script and its modules."""
    import ast

    def constants(*nodes: object) -> "List[str]":
        return [
            it.value for it in nodes if isinstance(it, ast.Constant) and isinstance(it.value, str)
        ]

    def is_environ(node: object) -> bool:
        return getattr(node, "attr", getattr(node, "id", None)) == "environ"

    def importing(name: str, *names: str) -> "Iterator[Entry]":
        yield (IMPORT, name, *names)
        own = os.path.join(folder, *name.split("."))
        for file in [f"{own}.py", f"{own}/__init__.py"]:
            yield from guess(file, folder, seen)

    def entries(statements: "List[Any]") -> "Iterator[Entry]":
        for it in statements:
            call = getattr(it, "value", None)
            if isinstance(it, ast.Import):
                for alias in it.names:
                    yield from importing(alias.name)
            elif isinstance(it, ast.ImportFrom) and it.module and not it.level:
                yield from importing(
                    it.module, *(alias.name for alias in it.names if alias.name != "*")
                )
            elif isinstance(it, ast.Try):
                yield from entries(it.body)
            elif isinstance(it, ast.Assign) and isinstance(it.targets[0], ast.Subscript):
                pair = constants(it.targets[0].slice, it.value)
                if is_environ(it.targets[0].value) and len(pair) == 2:
                    yield (SET, *pair)
            elif isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "setdefault":
                pair = constants(*call.args)
                if (
                    is_environ(getattr(call.func, "value", None))
                    and len(pair) == 2
                    and pair[0] not in os.environ
                ):
                    yield (SET, *pair)

    if script not in seen and os.path.isfile(script):
        seen.append(script)
        try:
            with open(script, "rb") as file:
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):
            return
        yield from entries(tree.body)

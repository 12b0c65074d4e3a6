"""Runs our code after the program's own import of a module, or around a call that it makes.

A patch passes on whatever arguments it gets, and no error of its own reaches the program.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Dict, List, Optional, Set, Tuple

    Callback = Callable[..., Any]
    OnError = Callable[[Exception], None]


class AfterImport:
    """A finder that leaves the finding to the others."""

    def __init__(self, callback_for: "Callable[[str], Optional[Callable[[Any], None]]]") -> None:
        self.callback_for = callback_for
        self.finding: Set[str] = set()

    def find_spec(self, name: str, *arguments: "Any", **options: "Any") -> "Optional[ModuleSpec]":
        # Another finder like this one may ask us in turn.
        callback = None if name in self.finding else self.callback_for(name)
        if callback is None:
            return None
        self.finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, *arguments, **options) for finder in finders)
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self.finding.discard(name)
        loader = getattr(spec, "loader", None)
        # Only a loader of this one module may be changed.
        if getattr(loader, "name", None) == name:
            after(loader, "exec_module", lambda _, module: callback(module))
        return spec


class StandIn:
    """Replaces a built-in function. Like one, it never becomes a method, and pickles by name.

    `around` gets a function that makes the call, and then the values of its arguments.
    """

    def __init__(self, module: "ModuleType", name: str, around: "Callback") -> None:
        self.original, self.around = getattr(module, name), around
        self.__module__, self.__name__, self.__wrapped__ = module.__name__, name, self.original
        setattr(module, name, self)
        # shutil asks these what a function can do.
        for abilities in (os.supports_fd, os.supports_dir_fd):
            if self.original in abilities:
                abilities.add(self)

    def __call__(self, *arguments: object, **options: object) -> object:
        values = [*arguments, *options.values()]
        return self.around(lambda: self.original(*arguments, **options), *values)

    def __reduce__(self) -> str:
        return self.__name__


def _ignore(_: Exception) -> None:
    pass


def _like(original: "Callback", wrapper: "Callback") -> "Callback":
    import functools

    return functools.wraps(original)(wrapper)


def after(owner: object, name: str, callback: "Callback", on_error: "OnError" = _ignore) -> None:
    """Has each call that returns also call back, with the result and the arguments."""
    original = getattr(owner, name)

    def wrapper(*arguments: object, **options: object) -> object:
        result = original(*arguments, **options)
        try:
            callback(result, *arguments, **options)
        except Exception as error:
            on_error(error)
        return result

    setattr(owner, name, _like(original, wrapper))


def around(owner: object, name: str, callback: "Callback", on_error: "OnError" = _ignore) -> None:
    """Leaves each call to the callback, which gets the original and then the arguments.

    If the callback itself fails, the call goes on, or ends, as the original alone would have it.
    """
    original = getattr(owner, name)

    def wrapper(*arguments: object, **options: object) -> object:
        outcomes: List[Tuple[bool, Any]] = []

        def observed(*arguments: object, **options: object) -> object:
            try:
                outcomes.append((True, original(*arguments, **options)))
            except Exception as error:
                outcomes.append((False, error))
                raise
            return outcomes[-1][1]

        try:
            try:
                return callback(observed, *arguments, **options)
            except Exception as error:
                if outcomes and outcomes[-1][1] is error:
                    raise
                on_error(error)
            if outcomes and not outcomes[-1][0]:
                raise outcomes[-1][1]
            return outcomes[-1][1] if outcomes else original(*arguments, **options)
        finally:
            # An error's traceback leads back to this list, and may hold the script's tensors.
            outcomes.clear()

    setattr(owner, name, _like(original, wrapper))


class with_value:
    """Gives an attribute another value for the length of a `with`."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value

    def __enter__(self) -> None:
        # It may be inherited, or be a class's method.
        self.own = vars(self.owner).get(self.name, self)
        setattr(self.owner, self.name, self.value)

    def __exit__(self, *_: object) -> None:
        if self.own is self:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.own)


def until_closed(patches: "ExitStack", owner: object, name: str, callback: "Callback") -> None:
    """For a callback that runs the script's code, such as a save, whose errors must be raised."""
    original = getattr(owner, name)
    wrapper = _like(original, lambda *rest, **options: callback(original, *rest, **options))
    patches.enter_context(with_value(owner, name, wrapper))


class Patches:
    """Those for one module of a library, which go in together or not at all."""

    def __init__(self, on_error: "OnError") -> None:
        self.on_error = on_error
        self._originals: List[with_value] = []

    def set(self, owner: object, name: str, value: object) -> None:
        original = with_value(owner, name, value)
        original.__enter__()
        self._originals.append(original)

    def after(self, owner: object, name: str, callback: "Callback") -> None:
        self.set(owner, name, getattr(owner, name))
        after(owner, name, callback, self.on_error)

    def around(self, owner: object, name: str, callback: "Callback") -> None:
        self.set(owner, name, getattr(owner, name))
        around(owner, name, callback, self.on_error)

    def before(self, owner: object, name: str, callback: "Callback") -> None:
        def call(original: "Callback", *arguments: object, **options: object) -> object:
            callback(*arguments, **options)
            return original(*arguments, **options)

        self.around(owner, name, call)

    def take_back(self) -> None:
        while self._originals:
            self._originals.pop().__exit__()


def uncompiled(hook: "Callback") -> "Callback":
    """For an optimizer's hook. torch.compile would warn of one that it tried to trace."""
    vars(hook)["_torchdynamo_disable"] = True
    return hook


def argument(
    arguments: "Tuple[Any, ...]", options: "Dict[str, Any]", place: int, name: str
) -> "Any":
    """One that may be given by its place or by its name. `None` if it is not given."""
    return arguments[place] if len(arguments) > place else options.get(name)


def with_argument(
    arguments: "Tuple[Any, ...]", options: "Dict[str, Any]", place: int, name: str, value: object
) -> "Tuple[Tuple[Any, ...], Dict[str, Any]]":
    if len(arguments) > place:
        return (*arguments[:place], value, *arguments[place + 1 :]), options
    return arguments, {**options, name: value}

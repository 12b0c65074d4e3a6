"""Runs our code after the program's own import of a module, or around a call that it makes."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Dict, Optional


class AfterImport:
    """A finder that leaves the finding to the others."""

    def __init__(self, callbacks: "Dict[str, Callable[[Any], None]]") -> None:
        self.callbacks = callbacks

    def find_spec(self, name: str, *arguments: "Any", **options: "Any") -> "Optional[ModuleSpec]":
        # Taken out meanwhile, as another finder like this one may ask us in turn.
        callback = self.callbacks.pop(name, None)
        if callback is None:
            return None
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, *arguments, **options) for finder in finders)
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self.callbacks[name] = callback
        loader = getattr(spec, "loader", None)
        # Only a loader of this one module may be changed.
        if getattr(loader, "name", None) == name:

            def loaded(_: object, module: "ModuleType") -> None:
                callback(module)

            after(loader, "exec_module", loaded)
        return spec


class StandIn:
    """Replaces a built-in function. Like one, it never becomes a method, and pickles by name.

    `around` gets a function that makes the call, and then the values of its arguments.
    """

    def __init__(self, module: "ModuleType", name: str, around: "Callable[..., object]") -> None:
        self.original, self.around = getattr(module, name), around
        self.__module__, self.__name__ = module.__name__, name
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


def _wrapped(original: "Callable[..., object]", callback: "Callable[..., object]") -> object:
    import functools

    @functools.wraps(original)
    def wrapper(*arguments: object, **options: object) -> object:
        return callback(original, *arguments, **options)

    return wrapper


def around(owner: object, name: str, callback: "Callable[..., object]") -> None:
    """Leaves each call to the callback, which gets the original and then the arguments."""
    setattr(owner, name, _wrapped(getattr(owner, name), callback))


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


def until_closed(
    patches: "ExitStack", owner: object, name: str, callback: "Callable[..., object]"
) -> None:
    """As `around`, but not for good."""
    patches.enter_context(with_value(owner, name, _wrapped(getattr(owner, name), callback)))


def after(owner: object, name: str, callback: "Callable[..., None]") -> None:
    """Has each call that returns also call back, with the result and the arguments."""
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **options: object) -> object:
        result = original(*arguments, **options)
        try:
            callback(result, *arguments, **options)
        except Exception:
            pass
        return result

    setattr(owner, name, wrapper)


def before(owner: object, name: str, callback: "Callable[..., None]") -> None:
    """Has each call first call back, with the arguments."""
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **options: object) -> object:
        try:
            callback(*arguments, **options)
        except Exception:
            pass
        return original(*arguments, **options)

    setattr(owner, name, wrapper)

"""Paceline's hook: reports an uncaught exception, and lets the agent read this process's stack.

It runs before every Python program of the job, on Python 3.6 and later. So it imports almost
nothing, and no failure of its own may reach the program.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import NoReturn, Optional, Tuple, Type, Union

# A write to a pipe of at most this many bytes is never mixed with another's.
_ATOMIC_WRITE = 4096
_SUMMARY_BYTES = 900


class _Hook:
    def __init__(self, folder: str, tag: str, signal: int) -> None:
        self.folder = folder
        self.tag = tag
        self.signal = signal
        self.pid = os.getpid()
        self.reported = False
        # The outermost frame, where it stood, the exception, and who raised it.
        self.last_exit: Optional[Tuple[FrameType, int, SystemExit, str]] = None

    def send(self, kind: str, summary: str = "", detail: str = "") -> None:
        def encode(text: str) -> bytes:
            return text.replace("\0", " ").encode("utf-8", "replace")

        head = encode(f"{kind} {self.tag} {self.pid}\n")
        head += encode(" ".join(summary.split()))[:_SUMMARY_BYTES] + b"\n"
        room = _ATOMIC_WRITE - len(head) - 1
        pipe = os.open(os.path.join(self.folder, "events"), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, head + encode(detail)[-room:] + b"\0")
        finally:
            os.close(pipe)

    def offer_stack(self, kind: str) -> None:
        import faulthandler

        path = os.path.join(self.folder, "attempt", f"stack-{self.pid}")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Only the interrupted thread: reading the others while they run can crash.
        faulthandler.register(self.signal, file=file, all_threads=False)
        self.send(kind, os.environ.get("RANK", ""))

    def report(self, error: BaseException, note: str = "") -> None:
        # A forked child inherits the hook, and its exceptions are its parent's to handle.
        if self.reported or os.getpid() != self.pid:
            return
        self.reported = True
        try:
            import traceback

            summary = "".join(traceback.format_exception_only(type(error), error))
            detail = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            self.send("raised", summary, note or detail)
        except Exception:
            pass

    def watch_exceptions(self) -> None:
        previous = sys.excepthook

        def excepthook(
            kind: "Type[BaseException]", error: BaseException, trace: "Optional[TracebackType]"
        ) -> None:
            self.report(error)
            previous(kind, error, trace)

        sys.excepthook = excepthook

    def watch_shutdown(self) -> None:
        """Sees what the excepthook cannot, before DGL's exit handler waits for ever.

        That is sys.exit(1), and an exception after some library replaced the excepthook.
        """
        import builtins
        import threading

        # Python 3.9 and later run these before the handlers of atexit.
        register = getattr(threading, "_register_atexit", None)
        if register is None:
            return

        original_exit = sys.exit

        def exit(status: "Union[str, int, None]" = None) -> "NoReturn":
            if status:
                frame = sys._getframe(1)
                place = f"sys.exit was called at {frame.f_code.co_filename}:{frame.f_lineno}"
                while frame.f_back is not None:
                    frame = frame.f_back
                self.last_exit = (frame, frame.f_lasti, SystemExit(status), place)
            original_exit(status)

        sys.exit = exit
        vars(builtins).update(exit=exit, quit=exit)
        register(self.report_shutdown)

    def report_shutdown(self) -> None:
        if self.last_exit is not None and _ended_at(*self.last_exit[:2]):
            self.report(*self.last_exit[2:])
        error = getattr(sys, "last_value", None)
        trace = getattr(error, "__traceback__", None)
        if error is not None and trace is not None and _ended_at(trace.tb_frame, trace.tb_lasti):
            self.report(error)


def _ended_at(frame: "FrameType", instruction: int) -> bool:
    """Whether this is the program's outermost frame, and it ran no further."""
    is_main = frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy")
    return is_main and frame.f_lasti == instruction


def _claim() -> "Optional[str]":
    """Marks this process for its descendants, and gives its kind. A mere descendant has none."""
    # A nested launcher gives each of its workers another error file.
    identity = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    owner, _, owner_identity = os.environ.get("PACELINE_HOOK_OWNER", "").partition(" ")
    outermost = owner in ("", str(os.getpid()))
    if not outermost and owner_identity == identity:
        return None
    os.environ["PACELINE_HOOK_OWNER"] = f"{os.getpid() if outermost else owner} {identity}"
    return "outermost" if outermost else "nested"


def _install(kind: "Optional[str]") -> _Hook:
    tag, signal, folder = os.environ["PACELINE_HOOK"].split(" ", 2)
    hook = _Hook(folder, tag, int(signal))
    if kind is not None:
        hook.watch_exceptions()
    if kind == "outermost" and "DGL_ROLE" in os.environ:
        hook.watch_shutdown()
    return hook


def _chain() -> None:
    """Leaves sys.path as it would have been, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _start_cold() -> None:
    try:
        kind = _claim()
        if kind is not None:
            _install(kind).offer_stack(kind)
    except Exception:
        pass
    _chain()


def _start_warm(order: str) -> None:
    try:
        from _paceline_warm import Parking

        del sys.modules["_paceline_warm"]
        hook, parking = _install(_claim()), Parking(order)
    except BaseException:
        # Python would go on to the script, outside any attempt.
        os._exit(1)
    try:
        _chain()
    finally:
        parking.park(hook.send)
        try:
            _claim()
            hook.offer_stack("outermost")
        except Exception:
            pass


if "PACELINE_HOOK_PARK" in os.environ:
    _start_warm(os.environ.pop("PACELINE_HOOK_PARK"))
else:
    _start_cold()

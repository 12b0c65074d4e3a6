"""How this process ends. Behind a wrapper, the agent may not learn that from anyone else."""

import atexit
import builtins
import gc
import os
import sys

from .agent import Agent
from .patching import StandIn, after
from .protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Callable, List, Optional, Tuple, Type

# In characters of up to four bytes: what fits in one message beside a summary, and in all.
_PART = 750
_LONGEST = 48_000


class Ending:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.pid = os.getpid()
        self.needs_status = self.has_raised = False
        # Under DGL the exit handlers wait for ever, so no exit code will come.
        self.hangs_at_exit = False
        # Its exceptions and exits go no further than multiprocessing.
        self.is_pools = False
        # The next attempt waits for a hurried exit.
        self.is_hurried = self.has_frozen_imports = False
        self.code, self.script = 0, ""
        self.on_raising: Optional[Callable[[str], None]] = None
        self.on_error: Optional[Callable[[BaseException], None]] = None
        # The outermost frame, where it stood, the code, and the summary and detail of the reason.
        self.last_exit: Optional[Tuple[FrameType, int, int, Optional[Tuple[str, str]]]] = None
        self.exit_call = ("", "")
        # The input and output that it started with.
        self.streams: List[str] = []
        # As the first to be registered, it runs last.
        atexit.register(self._prepare_collector)

    def watch(self) -> None:
        previous = sys.excepthook

        def excepthook(
            kind: "Type[BaseException]", error: BaseException, trace: "Optional[TracebackType]"
        ) -> None:
            # A script may call this to log an error that it has caught.
            if error is getattr(sys, "last_value", None) and not _is_main(_outermost()):
                self._raised(1, self._describe(error))
            previous(kind, error, trace)

        sys.excepthook = excepthook
        for module, name in [(sys, "exit"), (builtins, "exit"), (builtins, "quit")]:
            StandIn(module, name, self._exit)
        StandIn(os, "_exit", self._exit_at_once)
        StandIn(os, "execv", self._exec)
        StandIn(os, "execve", self._exec)
        atexit.register(self._exiting)
        if "DGL_ROLE" in os.environ:
            import threading

            self.hangs_at_exit = True
            # Python 3.9 and later run these before the handlers of atexit.
            getattr(threading, "_register_atexit", atexit.register)(self.look_back)

    def introduce(self) -> None:
        """Says what it runs, and whether a pipeline will drop its exit code."""
        try:
            self.needs_status |= os.getsid(0) != os.getpid()
            with open("/proc/self/cmdline", "rb") as file:
                self.script = _script(os.fsdecode(file.read()))
            self.streams = self.streams or [os.readlink(f"/proc/self/fd/{it}") for it in (0, 1)]
            is_fed, is_piped = (_is_in_a_pipeline(*it) for it in enumerate(self.streams))
            # A filter at the end of a pipeline does none of the job's work.
            self._send(f"{News.RUNS} {is_piped:d}", "" if is_fed and not is_piped else self.script)
        except (OSError, ValueError):
            pass

    def watch_in_pool(self) -> None:
        import traceback

        def printed(*_: object, **__: object) -> None:
            error = sys.exc_info()[1]
            if error is not None and sys._getframe(2).f_code.co_name == "_bootstrap":
                # Process.join passes no exception on.
                self._send(f"{News.RUNS} 1", self.script)
                self._raised(1, self._describe(error))

        self.pid, self.is_pools = os.getpid(), True
        after(traceback, "print_exc", printed)

    def _describe(self, error: BaseException) -> "Tuple[str, str]":
        if self.on_error is not None:
            self.on_error(error)
        return _in_words(error)

    def _send(self, kind: str, summary: str = "", detail: str = "") -> None:
        # A forked child inherits all this, and its end is its parent's to handle.
        if os.getpid() == self.pid:
            self.agent.send(kind, summary, detail)

    def _raised(self, code: int, description: "Tuple[str, str]") -> None:
        if not self.has_raised:
            self.has_raised, self.code = True, code
            # First, since the agent may stop us as soon as it knows.
            if self.on_raising is not None:
                self.on_raising(description[0])
            summary, detail = description
            while len(detail) > _PART:
                self._send(News.TRACEBACK, "", detail[:_PART])
                detail = detail[_PART:]
            self._send(f"{News.RAISED} {code}", summary, detail)

    def _exit(self, original: "Callable[[], object]", *_: object) -> object:
        handled = sys.exc_info()[1]
        try:
            return original()
        except SystemExit as error:
            self._note_exit(error.code, handled, sys._getframe(1))
            raise

    def _note_exit(
        self, status: object, handled: "Optional[BaseException]", frame: "FrameType"
    ) -> None:
        code = status & 0xFF if isinstance(status, int) else int(status is not None)
        frame, reason = frame.f_back or frame, None
        if code and isinstance(handled, Exception):
            # Hydra, for one, prints an exception and exits.
            reason = self._describe(handled)
            if self.is_pools:
                self._raised(code, reason)
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self.exit_call = (f"SystemExit: {status}", f"sys.exit was called at {place}")
        frame = _outermost()
        self.last_exit = (frame, frame.f_lasti, code, reason)

    def _exit_at_once(
        self, original: "Callable[[], object]", status: object = None, *_: object
    ) -> object:
        if isinstance(status, int):
            self._send(f"{News.EXITS} {status & 0xFF}")
        return original()

    def _exec(self, original: "Callable[[], object]", *_: object) -> object:
        self._send(News.EXECS)
        return original()

    def look_back(self, is_held_up: bool = False) -> None:
        """Finds a sys.exit that nothing caught, or an exception that another excepthook got."""
        # To keep the frame would keep the program's open files from being flushed and closed.
        last_exit, self.last_exit = self.last_exit, None
        if last_exit is not None and _ended_at(*last_exit[:2]):
            self.code, reason = last_exit[2:]
            if reason is not None or (self.code and (is_held_up or self.hangs_at_exit)):
                self._raised(self.code, reason or self.exit_call)
        error = getattr(sys, "last_value", None)
        trace = getattr(error, "__traceback__", None)
        if error is not None and trace is not None and _ended_at(trace.tb_frame, trace.tb_lasti):
            self._raised(1, self._describe(error))

    def _exiting(self) -> None:
        try:
            self.look_back()
            # At our start, the shell may not yet have closed its ends of the pipe.
            self.introduce()
            self._send(f"{News.EXITS} {self.code}")
            if self.needs_status and self.code == 0 and os.getpid() == self.pid:
                self._send_status_at_exit()
        except Exception:
            pass

    def freeze_imports(self) -> None:
        """The collector then skips them, as when Trainer calls it before it loads a checkpoint."""
        self.has_frozen_imports = True
        gc.freeze()

    def _prepare_collector(self) -> None:
        try:
            if self.is_hurried:
                from .garbage import needs_collecting

                if not needs_collecting(self.agent.folder):
                    return gc.freeze()
        except Exception:
            pass
        if self.has_frozen_imports:
            gc.unfreeze()

    def _send_status_at_exit(self) -> None:
        """Python shows no handler the code of `raise SystemExit(3)`, but the C library does.

        By then no Python can run. So the message waits in a stream, and fputc adds the code to it.
        """
        import ctypes

        libc = ctypes.CDLL(None)
        on_exit, libc.fdopen.restype = libc.on_exit, ctypes.c_void_p
        stream = ctypes.c_void_p(libc.fdopen(os.dup(self.agent.pipe()), b"w"))
        if stream:
            head = self.agent.head(News.STATUS)
            libc.fwrite(head, ctypes.c_size_t(1), ctypes.c_size_t(len(head)), stream)
            on_exit(libc.fputc, stream)


def _without_middle(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def _in_words(error: BaseException) -> "Tuple[str, str]":
    """Its summary and its traceback."""
    try:
        import traceback

        summary = traceback.format_exception_only(type(error), error)
        detail = traceback.format_exception(type(error), error, error.__traceback__)
        # The agent shortens it with care. This only bounds what goes through the pipe.
        whole = "".join(_without_middle(part, _LONGEST // 4) for part in detail)
        return "".join(summary), _without_middle(whole, _LONGEST)
    except OSError:
        # With no file descriptor left, nothing can be imported.
        return f"{type(error).__name__}: {error}", ""
    except Exception:
        return type(error).__name__, ""


def _ended_at(frame: "FrameType", instruction: int) -> bool:
    """Whether this is the program's outermost frame, and it ran no further."""
    return frame.f_back is None and _is_main(frame) and frame.f_lasti == instruction


def _is_main(frame: "FrameType") -> bool:
    is_top = frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return is_top and frame.f_globals.get("__name__") in ("__main__", "runpy")


def _outermost() -> "FrameType":
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _script(command: str) -> str:
    """The script or module in Python's command line. There is none with -c."""
    words = iter(command.split("\0")[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, "")
        elif word in ("-c", "-"):
            break
        elif not word.startswith("-"):
            return word
    return ""


def _is_in_a_pipeline(stream: int, pipe: str) -> bool:
    """Whether the nearest shell holds no end of this stream's pipe. In `$(...)`, the shell does."""
    pid = os.getpid()
    try:
        while pipe.startswith("pipe:") and pid != os.getsid(0):
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
            program, files = os.path.basename(os.readlink(f"/proc/{pid}/exe")), f"/proc/{pid}/fd/"
            if program.endswith(("sh", "busybox")):
                return all(os.readlink(files + name) != pipe for name in os.listdir(files))
            # A command such as `timeout` passes on the stream and the exit code. Others may judge.
            if program.startswith("python") or os.readlink(f"{files}{stream}") != pipe:
                break
    except OSError:
        pass
    return False

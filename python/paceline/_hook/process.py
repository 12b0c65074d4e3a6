"""What this Python is to its rank, and whether it trains."""

import os
import sys
import time
from contextlib import suppress

from . import facts, listings
from .agent import Agent, checkpoint_dir, is_restart
from .ending import Ending
from .patching import StandIn
from .protocol import Feature, News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, NoReturn, Optional

    from .import_log import ImportLog
    from .journal import Journal
    from .loads import Loads
    from .observer import Observer
    from .save_requests import SaveRequests
    from .saves import Saves
    from .steps import Steps

_REFUSAL_SECONDS = 3
# Holds the pid, the kind and the marks of the nearest Python that is outermost or a worker.
_OWNER = "PACELINE_HOOK_OWNER"
# torchrun sets the first for each of its workers, and deepspeed the second.
_LAUNCHERS_MARKS = ("TORCHELASTIC_ERROR_FILE", "CROSS_RANK")


class Process:
    # Absent without an agent.
    running: "Optional[Process]" = None

    def __init__(self) -> None:
        self.agent = Agent()
        self.ending = Ending(self.agent)
        self.kind, self.owner = News.OUTERMOST, 0
        self.is_spawned = "--multiprocessing-fork" in getattr(sys, "argv", ())
        self.is_announced = self.has_stepped = self.has_told_resume = self.dumps_crashes = False
        self._steps: Optional[Steps] = None
        self.observer: Optional[Observer] = None
        self._saves: Optional[Saves] = None
        self.rank, self.is_in_a_group = 0, False
        self._place: Optional[int] = None
        self._requests: Optional[SaveRequests] = None
        self._journal: Optional[Journal] = None
        self._loads: Optional[Loads] = None
        # It joins a group in its parent's name, as the writer of an asynchronous save does.
        self.is_helper = False
        self.import_log: Optional[ImportLog] = None
        # Under --warm, what a service was started with.
        self.environment: Optional[Dict[bytes, bytes]] = None
        self.arguments: List[str] = []
        self.folder = ""
        # That of survivor.py, while a training has one.
        self.survivor: Any = None
        # That of the first checkpoint that it resumed from, which may be an earlier run's.
        self.curve_id = ""

    @property
    def steps(self) -> "Steps":
        if self._steps is None:
            from .steps import Steps

            self._steps = Steps(self._open_page)
            self.ending.on_error = self._dies_of
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._forget_parents_page)
        return self._steps

    @property
    def loads(self) -> "Loads":
        if self._loads is None:
            from .loads import Loads

            self._loads = Loads(self.steps)
        return self._loads

    @property
    def requests(self) -> "SaveRequests":
        if self._requests is None:
            from .save_requests import SaveRequests

            self._requests = SaveRequests(self.agent, self.ending, self.steps, self.saves)
        return self._requests

    def _open_journal(self) -> "Optional[Journal]":
        if self._journal is None and "PACELINE_HOOK_SAVES" in os.environ:
            from .journal import Journal

            self._journal = Journal(self.agent, self.rank)
        return self._journal

    def saves(self) -> "Optional[Saves]":
        """Only a process that trains has checkpoints."""
        if self._saves is None and self.steps.is_expected():
            journal = self._open_journal()
            if journal is not None:
                from .saves import Saves

                self._saves = Saves(journal, self.steps, self.place_in_line(), self.loads.restored)
        return self._saves if self._saves and self._saves.pid == os.getpid() else None

    def saving(self) -> "Optional[Saves]":
        """As a save call begins. Before the first step, it may replace a later save."""
        if self._saves is None or not (self.has_stepped or self._saves.count >= 0):
            if self.saves() and is_restart() and not self.has_stepped:
                self._review(None)
        return self.saves()

    def _review(self, step: "Optional[int]") -> None:
        journal = self._open_journal() if is_restart() or self.loads.restored else None
        if journal is not None and self.observer is not None:
            self.loads.await_review(journal, step, self.place_in_line(), self.is_in_a_group)

    def place_in_line(self) -> int:
        """How many Pythons of this rank have trained before it, as in `a.py && b.py`."""
        if self._place is None:
            name = os.path.join(self.agent.folder, "attempt", f"trainer-{self.rank}-")
            self._place = next(it for it in range(1 << 16) if not os.path.exists(f"{name}{it}"))
            # A helper of one rank has no counterpart on the others, so it takes no place.
            if self.is_in_a_group or os.environ.get("WORLD_SIZE", "1") == "1":
                open(f"{name}{self._place}", "w").close()
        return self._place

    def _make_folder(self, call: "Callable[[], object]", path: "Any" = None, *_: object) -> object:
        with suppress(Exception):
            is_given = checkpoint_dir() and os.path.samefile(path, checkpoint_dir())
            # The agent has made it, and the script may expect to be the first.
            if is_given and not os.listdir(path):
                return None
        with suppress(Exception):
            saves = self.saves() if self.has_stepped else None
            if saves is not None and not os.path.lexists(path):
                saves.makes_folder(os.path.realpath(os.fsdecode(path)))
        return call()

    def _rename(self, call: "Callable[[], object]", *paths: "Any") -> object:
        saves, real = self._saves, []
        if saves is not None and saves.paths and len(paths) == 2:
            with suppress(Exception):
                parts = [os.path.split(os.fsdecode(it).rstrip("/")) for it in paths]
                real = [os.path.join(os.path.realpath(folder), name) for folder, name in parts]
        return saves.rename(call, *real) if saves and real else call()

    def resumes(self, step: int, is_declared: bool, replica: int = 0) -> None:
        """`is_declared`: the framework says so. `replica` sums up weights that must be alike."""
        if is_declared and not self.has_stepped:
            self.steps.start, self.steps.is_start_certain = step, True
        if self.is_in_a_group and not self.has_told_resume:
            self.has_told_resume = True
            self.agent.send(f"{News.RESUMES} {self.rank} {is_declared:d} {replica}", str(step))

    def curve(self) -> str:
        """Names the experiment to those who plot it."""
        self.curve_id = self.curve_id or os.environ["PACELINE_RUN_ID"]
        return self.curve_id

    def refuse(self, why: str, hint: str, sizes: str = "") -> "NoReturn":
        """Ends the job, or with `sizes` only an attempt that could have one of those."""
        if self.survivor is not None:
            self.survivor.close()
        self.agent.send(f"{News.REFUSES} {sizes}", why, hint)
        # An exit before the agent's signal would be a failure of its own.
        time.sleep(_REFUSAL_SECONDS)
        raise SystemExit(2)

    def _dies_of(self, error: BaseException) -> None:
        with suppress(Exception):
            if self.survivor is not None and isinstance(error, Exception):
                self.survivor.after_error()
            if self._saves is not None:
                self._saves.rescue()
            journal = (
                None if self.has_stepped or "torch" not in sys.modules else self._open_journal()
            )
            if journal is not None:
                self.loads.failed(journal, error)

    def _forget_parents_page(self) -> None:
        self.observer = self.ending.on_raising = self._place = None
        self._journal = self._saves = self._requests = self.survivor = None
        self.steps.reset()

    def _open_page(self) -> "memoryview[float]":
        from . import page
        from .observer import Observer

        if not self._is_in_sight():
            return page.private()
        try:
            shared = page.shared(self.agent)
            self.observer = Observer(self.agent, shared, self.ending.look_back)
        except (OSError, RuntimeError) as error:
            self.agent.give_up("see steps and collectives", error)
            return page.private()
        self.ending.on_raising = self._explain
        return shared

    def _explain(self, summary: str) -> None:
        if self.observer is not None and "gloo" in summary:
            self.observer.tell_of_failure()

    def start(self, is_warm: bool = False) -> None:
        if "PACELINE_HOOK_IMPORTS" in os.environ and os.environ.get("DGL_ROLE") == "server":
            self.environment, self.arguments = dict(os.environb), sys.argv[1:]
            self.folder = os.getcwd()
        Process.running, rank = self, os.environ.get("RANK", "")
        self.rank = int(rank) if rank.isdigit() else 0
        StandIn(os, "mkdir", self._make_folder)
        StandIn(os, "rename", self._rename)
        StandIn(os, "replace", self._rename)
        if is_restart() or checkpoint_dir():
            listings.hide(is_restart())
            facts.listener = self.agent
        if checkpoint_dir():
            with suppress(Exception):
                from .removal import retry_removals

                retry_removals(checkpoint_dir())
        marks = [os.environ.get(name, "") for name in _LAUNCHERS_MARKS]
        if _OWNER in os.environ:
            pid, kind, *owners_marks = os.environ[_OWNER].split("\t")
            is_launched = any(own and own != other for own, other in zip(marks, owners_marks))
            if int(pid) == os.getpid():
                # It has replaced itself by exec.
                self.kind = kind
            else:
                self.kind, self.owner = News.WORKER if is_launched else News.DESCENDANT, int(pid)
        if self.kind != News.DESCENDANT:
            os.environ[_OWNER] = "\t".join([str(os.getpid()), self.kind, *marks])
            self._announce()
        log = os.environ.pop("PACELINE_HOOK_IMPORTS", None)
        if log is not None:
            from .import_log import ImportLog

            self.import_log = ImportLog(os.path.join(self.agent.folder, log), is_new=not is_warm)

    def take_over(self) -> None:
        """In a forked copy, which is now what its original was in an earlier attempt."""
        self.ending.pid, self.ending.streams = os.getpid(), []
        os.environ[_OWNER] = "\t".join([str(os.getpid()), *os.environ[_OWNER].split("\t")[1:]])
        self._announce()

    def _announce(self) -> None:
        if not self.is_announced:
            self.ending.watch()
        self.is_announced = True
        if self.kind == News.WORKER:
            self.ending.needs_status = True
        try:
            self._offer_stacks()
        finally:
            self.agent.send(f"{self.kind} {self.owner} {os.environ.get('RANK', '')}")
            self.ending.introduce()

    def _offer_stacks(self) -> None:
        import faulthandler

        file = self._dump_stack_to(f"stack-{os.getpid()}")
        if self.dumps_crashes or not faulthandler.is_enabled():
            self.dumps_crashes = True
            faulthandler.enable(file)

    def offer_workers_stack(self) -> None:
        """A loader's workers come and go, so they share a file. The agent asks one at a time."""
        self._dump_stack_to("stack-workers")

    def _dump_stack_to(self, name: str) -> int:
        import faulthandler

        path = os.path.join(self.agent.folder, "attempt", name)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Only the interrupted thread: reading the others while they run can crash.
        faulthandler.register(self.agent.stack_signal, file=file, all_threads=False)
        return file

    def _is_in_a_pool(self) -> bool:
        """A pool's workers are killed as a matter of course, and their parent answers for them."""
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        return self.is_spawned or "-packages/" in script or os.getpid() != self.ending.pid

    def _is_in_sight(self) -> bool:
        """In another namespace our pid means nothing to the agent."""
        return os.stat("/proc/self/ns/pid").st_ino == self.agent.pid_namespace

    def _trains(self, news: str) -> None:
        if self.import_log is not None:
            self.import_log.commit()
        if not self._is_in_sight():
            return
        if not self.is_announced and self._is_in_a_pool():
            self.agent.pid = self.owner
        elif not self.is_announced:
            self._announce()
        self.ending.needs_status = True
        self.agent.send(news)

    def meets(self, url: str) -> None:
        """From here on the other ranks wait for this one."""
        self.is_helper = os.path.exists(self._member_file(os.getppid(), os.environ.get("RANK")))
        if self.is_helper:
            return
        is_forked = os.getpid() != self.ending.pid
        is_child = is_forked or (self.is_spawned and not self.is_announced)
        # A child of multiprocessing that meets at MASTER_ADDR is a rank, and no mere worker.
        if is_child and url.startswith("env://") and self._is_in_sight():
            self.owner = self.ending.pid if self.is_announced else self.owner
            self.kind, self.agent.pid = News.DESCENDANT, os.getpid()
            self.ending.watch_in_pool()
            self._announce()
        self.joined()

    def _member_file(self, pid: int, rank: object) -> str:
        """It exists while that process is that rank of a group."""
        return os.path.join(self.agent.folder, "attempt", f"member-{pid}-{rank}")

    def joined(self, rank: object = "", size: object = "") -> None:
        if isinstance(rank, int) and isinstance(size, int) and size > 1:
            self.rank, self.is_in_a_group = rank, True
            try:
                self.place_in_line()
                open(self._member_file(os.getpid(), rank), "w").close()
            except OSError:
                pass
        self._trains(f"{News.JOINED} {rank} {size}")

    def stepped(self, own_count: int = 0) -> None:
        """`own_count` is the optimizer's count of its earlier steps, if it keeps one."""
        if not self.has_stepped:
            self.has_stepped = True
            self._trains(News.STEPPED)
            self._tell_of_features()
            steps = self.steps
            if own_count and not steps.is_start_certain:
                steps.start, steps.is_start_certain = own_count, True
            self._review(steps.start * steps.is_start_certain)
            self.loads.forget()

    def _tell_of_features(self) -> None:
        if self.steps.is_expected():
            self.agent.tell_of(Feature.COUNT_STEPS)
        if self.steps.checks is not None:
            self.agent.tell_of(Feature.GUARD_SAVES)
            self.agent.tell_of(Feature.CHECK_THE_TRAINING)

    def left(self) -> None:
        error = sys.exc_info()[1]
        with suppress(OSError):
            os.remove(self._member_file(os.getpid(), self.rank))
        if self.steps.checks is not None and error is None:
            self.steps.checks.finish()
        if self._requests is not None:
            self._requests.stop_listening()
        if self.observer is not None:
            self._explain(str(error))
            self.observer.leave_groups()
        # A `finally` leaves the group too, with an exception on its way.
        if self.is_announced and os.getpid() == self.ending.pid and error is None:
            self.agent.send(News.LEFT)

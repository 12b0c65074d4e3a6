"""Who says when a Loop saves, and who hears of it: the agents, or nobody."""

import os
import sys
import warnings

from .._hook import facts, peers
from .._hook.compiler_cache import CompilerCache
from .._hook.protocol import News, Slot
from .._hook.replicas import Replica
from .._hook.save_requests import ASKED, ROUTINE
from .._hook.saves import size_of
from .._hook.survivor import Survivor
from .._state import tensors
from .schedule import Schedule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, NoReturn, Optional

    from .._hook.process import Process
    from .._hook.survivor import Save
    from .._state import Parts
    from .contents import Contents

    # With whether somebody has asked for it, and whether it must be complete when it returns.
    SaveAll = Callable[[bool, bool], None]


class Nobody:
    """Under torchrun, or plain Python."""

    def __init__(self) -> None:
        self.schedule: Optional[Schedule] = Schedule()

    def resumes(self, path: str, record: "Dict[str, Any]") -> None:
        if record and peers.rank() == 0:
            print(f"paceline: the training resumes from {path}", file=sys.stderr)

    def is_of_this_run(self, record: "Dict[str, Any]") -> bool:
        return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"

    def names(self) -> "Dict[str, str]":
        return {}

    def refuse(self, why: str, hint: str, ranks: int = 0) -> "NoReturn":
        raise ValueError(f"{why}; {hint}")

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)

    def is_guarded(self, folder: str) -> bool:
        return False

    def weigh(self, contents: "Contents", step: int) -> bool:
        return tensors.are_finite(contents.weights())

    def spare_memory(self) -> float:
        """In bytes for this rank, or 0 if that is not known."""
        return 0

    def rest(
        self, step: int, parts: "Optional[Parts]", note: "Callable[[], None]", save: "SaveAll"
    ) -> None:
        if self.schedule is not None and self.schedule.is_due():
            save(False, False)

    def note_save(self, seconds: float, paths: "List[str]") -> None:
        if self.schedule is not None:
            self.schedule.note_save(seconds)

    def begin(self, contents: "Contents", save: "Save", parts: "Callable[[], Parts]") -> None:
        """At each rest."""

    def before_writing(self) -> None:
        """On the rank that writes."""

    def expect(self, total: int) -> None:
        """With the last step."""

    def note_progress(self) -> None:
        """For a batch that is skipped."""

    def leave(self, is_finished: bool) -> None:
        """No more rests will come, unless it begins again."""


class Agents(Nobody):
    def __init__(self, process: "Process", folder: str) -> None:
        self.process, self.folder = process, folder
        self.schedule = None if "PACELINE_HOOK_SAVE_EVERY" in os.environ else Schedule()
        self.cache = CompilerCache(process.agent, folder)
        self.survivor: Optional[Survivor] = None
        self.is_listening = False
        process.steps.expect()

    def resumes(self, path: str, record: "Dict[str, Any]") -> None:
        process, step = self.process, record.get("step", 0)
        process.resumes(step, is_declared=True)
        process.curve_id = process.curve_id or record.get("curve", "")
        text = f"resumes from {path}, at step {step}"
        text = text if record else f"begins at step 0, as {self.folder} has no checkpoint of it"
        process.agent.send(News.SAYS, f"the training {text}")

    def is_of_this_run(self, record: "Dict[str, Any]") -> bool:
        return record.get("run") == os.environ["PACELINE_RUN_ID"]

    def names(self) -> "Dict[str, str]":
        return {"run": os.environ["PACELINE_RUN_ID"], "curve": self.process.curve()}

    def refuse(self, why: str, hint: str, ranks: int = 0) -> "NoReturn":
        self.leave(is_finished=False)
        self.process.refuse(
            why, hint, facts.sizes(self.process.agent, ranks, ranks) if ranks else ""
        )

    def warn(self, text: str) -> None:
        self.process.agent.send(News.WARNS, text)

    def is_guarded(self, folder: str) -> bool:
        saves = self.process.saves()
        return (
            saves is not None and saves.journal.name_of(f"{os.path.realpath(folder)}/a") is not None
        )

    def weigh(self, contents: "Contents", step: int) -> bool:
        self.process.steps.note_weights(super().weigh(contents, step), step)
        return self.process.steps.are_weights_finite

    def spare_memory(self) -> float:
        return self.process.steps.page[Slot.SPARE_MEMORY]

    def begin(self, contents: "Contents", save: "Save", parts: "Callable[[], Parts]") -> None:
        if self.is_listening:
            return

        def replica() -> Replica:
            groups = (contents.modules, contents.optimizers, contents.others)
            modules, optimizers, others = (list(it.values()) for it in groups)
            obstacle = "" if optimizers else "it has no optimizer"
            if contents.remote:
                obstacle = "its embeddings are on the graph servers"
            return Replica(modules, optimizers, others, obstacle)

        self.is_listening = True
        self.process.requests.listen(self.folder, 3 * sum(map(tensors.size_of, contents.weights())))
        self.survivor = Survivor.of(self.process, replica, save, parts)

    def rest(
        self, step: int, parts: "Optional[Parts]", note: "Callable[[], None]", save: "SaveAll"
    ) -> None:
        requests, survivor = self.process.requests, self.survivor
        if survivor is None:
            return

        def save_unseen(is_asked: bool, waits: bool) -> None:
            """A survivor that finds the file leaves it at that."""
            with survivor.turn:
                save(is_asked, waits)

        with survivor.turn:
            note()
            survivor.leave_rest()
            survivor.rest(step, parts)
        purpose = requests.purpose_here()
        if purpose:
            save_unseen(purpose == ASKED, purpose != ROUTINE)
            requests.finish(step)
        super().rest(step, parts, note, save_unseen)

    def note_save(self, seconds: float, paths: "List[str]") -> None:
        super().note_save(seconds, paths)
        self.process.requests.note_save(seconds, size_of(paths))

    def before_writing(self) -> None:
        self.cache.pack()

    def expect(self, total: int) -> None:
        self.process.steps.set_total(total)

    def note_progress(self) -> None:
        self.process.steps.note_skip()

    def leave(self, is_finished: bool) -> None:
        """An iterator cannot tell `break` from an exception, so the survivor stays for both."""
        if self.is_listening:
            self.is_listening = False
            self.process.requests.stop_listening()
        if is_finished and self.survivor is not None:
            self.survivor.close()
        if is_finished and os.environ.get("LOCAL_RANK", "0") == "0":
            self.cache.remove()

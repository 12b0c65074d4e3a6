"""One training under --auto-resume: which checkpoint it resumes from, and our own saves.

Each of its checkpoints has a mark, which says what run and what training wrote it.
"""

import glob
import json
import os
import re
import shutil
import time
import zlib
from contextlib import suppress

from .._state import settings
from .._state.shards import ShardWriter
from . import facts, peers
from .agent import checkpoint_dir, write_whole
from .compiler_cache import CompilerCache
from .process import Process
from .protocol import News
from .save_requests import ASKED, ROUTINE
from .saves import size_of
from .survivor import Survivor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack
    from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

    from .._state import Parts
    from .replicas import Replica

    Mark = Dict[str, Any]

VERSION = 1
# A mark's `kind`. Only the extra ones are ever removed by us.
SCRIPTS, EXTRA, ASKED_FOR = "script", "extra", "asked"
_EXTRAS_KEPT = 2
_START_OVER = (
    "to start over, use another folder or empty {}; to go on from that checkpoint all the same, "
    "name it in the script"
)
# A folder with such a part in its name is a new one in each attempt.
_DATE = re.compile(r"\d{4}[-_.]?\d\d[-_.]?\d\d(?:\D{1,2}\d\d[-_.:]?\d\d(?:[-_.:]?\d+)?)?\d*")


def read_mark(text: bytes) -> "Optional[Mark]":
    """Anything may follow it."""
    with suppress(ValueError):
        mark, _ = json.JSONDecoder().raw_decode(text.decode("latin-1"))
        if isinstance(mark, dict) and mark.get("paceline") == VERSION:
            return mark
    return None


def state_bytes(model: "Any") -> int:
    """With the two moments that Adam keeps of each weight."""
    return sum(
        getattr(it, "ds_numel", it.numel()) * (it.element_size() + 8 * it.requires_grad)
        for it in model.parameters()
    )


class Found:
    """A complete checkpoint that training can go on from. A later one has a higher `age`."""

    def __init__(self, path: str, mark: "Optional[Mark]", age: float) -> None:
        self.path, self.mark, self.age = path, mark or {}, age


class Training:
    def __init__(self, process: Process, folder: str, plan: str, world: int) -> None:
        """`plan` tells it from other trainings of the script, as far as its settings can."""
        # The other ranks would never answer this one's questions.
        if world != peers.world() or process.requests.is_listening():
            raise ValueError("this training is inside another, or on only some of the ranks")
        self.process, self.requests, self.folder = process, process.requests, folder
        self.run, self.attempt = os.environ["PACELINE_RUN_ID"], int(os.environ["PACELINE_ATTEMPT"])
        self.plan, self.world = plan, world
        # In a file, since the rank's earlier Pythons count too.
        with open(f"{process.agent.folder}/attempt/trainings-{process.rank}", "a+") as file:
            file.seek(0)
            earlier = [json.loads(line) for line in file]
            file.write(json.dumps([os.path.abspath(folder), plan]) + "\n")
        self.number, self.in_folder = (
            len(earlier),
            [it for it, _ in earlier].count(os.path.abspath(folder)),
        )
        self.alike_in_folder = earlier.count([os.path.abspath(folder), plan])
        self.command = settings.command()
        self.settings: Dict[str, Any] = {}
        # The rows of all ranks in one step.
        self.batch = 0
        self.cache = CompilerCache(process.agent, folder)
        self.kind, self.serial, self.shards = SCRIPTS, 0, ShardWriter()
        # The last step from which it could resume.
        self.saved_step: Optional[int] = None
        # The oldest first.
        self.extras: List[str] = []
        # The newest of them with finite weights, which stays however many follow it.
        self.finite: Optional[str] = None
        self.find_own: Callable[[], List[Found]] = list
        which = json.dumps([self.run, os.path.abspath(folder), plan, self.alike_in_folder])
        self.list_of_extras = f"{process.agent.folder}/extras-{zlib.crc32(which.encode())}"

    def mark(self, step: int, is_finished: bool, **more: object) -> str:
        self.serial += 1
        names = "run attempt serial kind world plan number in_folder alike_in_folder command"
        return json.dumps(
            {
                "paceline": VERSION,
                "step": step,
                "is_finished": is_finished,
                "is_finite": self.process.steps.are_weights_finite,
                "curve": self.process.curve(),
                **{it: getattr(self, it) for it in [*names.split(), "settings", "batch"]},
                **more,
            }
        )

    def note_settings(self, more: "Dict[str, Any]") -> None:
        self.settings.update(settings.rank_0s(more))

    def _differences(self, mark: "Mark") -> "Tuple[List[str], bool]":
        return settings.differences(mark, self.settings, self.world, mark["plan"] != self.plan)

    def check_settings(self, found: Found, *more: str) -> None:
        """Refuses to pass an earlier run off as this one. `more` are further differences."""
        if found.mark.get("run", self.run) == self.run:
            return
        differences, is_refused = self._differences(found.mark)
        text = f"{found.path} is from another run: {'; '.join([*differences, *more])}"
        if is_refused or more:
            self.process.refuse(text, _START_OVER.format(self._folder_of(found)))
        if differences:
            self.remark(News.WARNS, f"{text}, so the resume is not exact")

    def _folder_of(self, found: Found) -> str:
        is_inside = os.path.abspath(found.path).startswith(f"{os.path.abspath(self.folder)}/")
        return self.folder if is_inside else os.path.dirname(found.path)

    def batch_to_keep(self, found: "Optional[Found]", given: int) -> int:
        """The rows of a step. `given` is what the script's settings make at this size."""
        mark = found.mark if found is not None else {}
        was_given = mark.get("settings", {}).get(settings.BATCH, 0) * mark.get("world", 0)
        # With the same ranks, a script that changes its batch means to.
        is_resized = mark.get("world") != self.world or mark.get("batch") != was_given
        return (is_resized and mark.get("batch")) or given

    def require_size(self, found: "Optional[Found]", least_ranks: int, ranks: int) -> None:
        """The batch can be kept on a number of ranks from the least on that divides `ranks`."""
        sizes = facts.sizes(self.process.agent, least_ranks, ranks)
        if found is not None and (self.world < least_ranks or ranks % self.world):
            why = f"{found.path} was trained on {found.mark['world']} ranks"
            why += f", and {self.world} cannot keep its batch and its place in the data"
            hint = _START_OVER.format(self._folder_of(found))
            self.process.refuse(why, f"use {found.mark['world']} ranks; or {hint}", sizes)

    def _is_its(self, found: Found, is_in_its_folder: bool) -> bool:
        mark = found.mark
        if not is_in_its_folder:
            return mark.get("number") == self.number
        # A script may skip what it has finished. But a plan may change with the size, or the run.
        if mark.get("run") == self.run and mark["world"] == self.world:
            return (mark["plan"], mark["alike_in_folder"]) == (self.plan, self.alike_in_folder)
        return bool(mark.get("in_folder", 0) == self.in_folder)

    def _candidates(
        self, find: "Callable[[str], Iterable[Found]]", versions: "List[str]"
    ) -> "List[Found]":
        """`versions` are other folders that a logger has made for this script."""
        found = [it for it in find(self.folder) if self._is_its(it, True)]
        dated = glob.glob(_DATE.sub("*", glob.escape(os.path.abspath(self.folder))))
        folders = {*dated, *versions} - {os.path.abspath(self.folder)}
        elsewhere = [it for folder in folders for it in find(folder) if it.mark]
        for it in elsewhere:
            it.age = os.path.getmtime(it.path)
        own = [it for it in elsewhere if it.mark["run"] == self.run]
        earlier = [it for it in elsewhere if it not in own and it.mark["command"] == self.command]
        # A new folder each time means a new experiment, unless the last run was cut short.
        if found or not earlier or max(earlier, key=lambda it: it.age).mark["is_finished"]:
            earlier = []
        return found + [it for it in own + earlier if self._is_its(it, False)]

    def choose(
        self,
        named: "Optional[str]",
        find: "Callable[[str], Iterable[Found]]",
        versions: "List[str]",
    ) -> "Optional[Found]":
        """`None` leaves it to the script, which has `named` one or not."""
        found = self._candidates(find, versions)
        # The best checkpoint so far may have been lost with the machine that a survivor outlived.
        found = [it for it in found if all(map(os.path.exists, it.mark.get("needs", ())))]
        own = [
            it
            for it in found
            if it.mark.get("run") == self.run and it.mark["attempt"] < self.attempt
        ]
        earlier = [it for it in found if it.mark.get("run") != self.run]
        newest = max(earlier, key=lambda it: it.age, default=None)
        if named and newest and os.path.realpath(named) != os.path.realpath(newest.path):
            earlier = []
        best = max(own, key=_order, default=None if named else newest)
        if best is not None and best.mark and best.mark["run"] != self.run:
            if self._folder_of(best) != self.folder and self._differences(best.mark)[1]:
                best = None
            else:
                self.check_settings(best)
        saves = checkpoint_dir()
        # Only the newest checkpoint is sure to be on every disk, and it may be another training's.
        if saves and not peers.are_alike(f"resume/{self.number}", str(best and _order(best))):
            self.remark(
                News.WARNS,
                f"not every machine has the last checkpoint in {self.folder}, so it is not used",
            )
            best = None
        # An earlier run's are kept if the script has gone back before them.
        extras = [*sorted(earlier, key=lambda it: it.age), *sorted(own, key=_order)]
        extras = [it for it in extras if it.mark.get("kind") == EXTRA]
        partial = self._partial_extras(find)
        finite = [it.path for it in extras if it.mark.get("is_finite", True)]
        if finite and self.finite not in partial:
            self.finite = finite[-1]
        self.note_extras(partial + [it.path for it in extras])
        self.find_own = lambda: self._candidates(find, versions)
        if best is not None:
            self.process.curve_id = self.process.curve_id or best.mark.get("curve", "")
            step = f", at step {best.mark['step']}" if best.mark else ""
            self.remark(News.SAYS, f"the training resumes from {best.path}{step}")
        elif named:
            self.remark(News.SAYS, f"the training resumes from {named}, which the script names")
        else:
            self.remark(
                News.SAYS,
                f"the training begins at step 0, as {self.folder} has no checkpoint of it",
            )
        return best

    def _partial_extras(self, find: "Callable[[str], Iterable[Found]]") -> "List[str]":
        """A machine's own disk has only its ranks' files of most, so `find` does not know those."""
        with suppress(OSError, ValueError), open(self.list_of_extras) as file:
            whole = {it.path for it in find(self.folder)}
            here = os.path.join(self.folder, "")
            extras, self.finite = json.load(file)
            extras = filter(os.path.exists, extras)
            return [it for it in extras if it.startswith(here) and it not in whole]
        return []

    def note_extras(self, paths: "List[str]", *begun: str) -> None:
        """`begun` is for the next attempt, should this one be killed in the midst of it."""
        self.extras = paths
        if _is_first_on_its_machine():
            with suppress(OSError):
                write_whole(
                    self.list_of_extras, json.dumps([[*paths, *begun], self.finite]).encode()
                )

    def remark(self, kind: str, text: str) -> None:
        self.process.agent.send(kind, text)

    def timed(self, save: "Callable[[], object]", step: int, path: str) -> object:
        """For any save from which the training could resume."""
        if self.process.rank == 0:
            self.cache.pack()
        if self.kind == EXTRA and not os.path.exists(path):
            self.note_extras(self.extras, path)
        began = time.monotonic()
        result = save()
        self.saved_step = step
        size = 0 if self.shards.is_writing() else size_of([path])
        self.requests.note_save(time.monotonic() - began, size)
        self.name_last_finite()
        return result

    def name_last_finite(self) -> None:
        """For the summary. Call it after any rotation, as the script's may remove that one."""
        if not self.process.steps.are_weights_finite and _is_first_on_its_machine():
            with suppress(OSError):
                finite = [it for it in self.find_own() if it.mark.get("is_finite")]
                last = max(finite, key=lambda it: it.age, default=Found("", {"step": 0}, 0))
                facts.last_finite(self.process.agent, last.mark["step"], last.path)

    def save(
        self, purpose: int, save: "Callable[[], Optional[str]]", spared: object = None
    ) -> None:
        """`save` gives its path, unless that is to count as the script's."""
        self.kind = ASKED_FOR if purpose == ASKED else EXTRA
        try:
            path = save()
        finally:
            self.kind = SCRIPTS
        extras = [it for it in self.extras if it != path]
        extras += [path] if path and purpose != ASKED else []
        if path in extras and self.process.steps.are_weights_finite:
            self.finite = path
        old = [it for it in extras[:-_EXTRAS_KEPT] if it != self.finite]
        for it in old if _is_first_on_its_machine() else []:
            if it != spared:
                _remove(it)
        self.note_extras([it for it in extras if it not in old])

    def cover(
        self,
        until: "ExitStack",
        replica: "Callable[[], Replica]",
        save: "Callable[[List[Parts]], str]",
        own_parts: "Callable[[], Parts]" = dict,
    ) -> Survivor:
        """Has a survivor of a fault `save`, which gets each rank's parts and gives the path."""

        def save_if_new(step: int, ranks: "List[Parts]") -> "Optional[str]":
            if step == self.saved_step and not survivor.has_dues:
                return None
            self.cache.pack()
            self.save(ROUTINE, lambda: save(ranks))
            self.saved_step = step
            return self.extras[-1]

        survivor = Survivor.of(self.process, replica, save_if_new, own_parts)
        until.callback(survivor.close)
        return survivor

    def run_to_its_end(self, train: "Callable[[], object]") -> object:
        try:
            result = train()
        except Exception:
            # Now, as the framework is about to take the training apart.
            if self.process.survivor is not None:
                self.process.survivor.after_error()
            raise
        self.shards.wait()
        if _is_first_on_its_machine():
            self.cache.remove()
        return result

    def may_save_its_end(self) -> bool:
        """A later attempt runs the script from its top, and should not have to train this again."""
        return peers.rank_0s(f"room/{self.number}", str(self.requests.has_room())) == "True"


def _is_first_on_its_machine() -> bool:
    """That rank tidies up, as each machine may have a disk of its own."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _order(found: Found) -> "Tuple[float, ...]":
    """Among one run's."""
    mark = found.mark
    return (mark["attempt"], mark["step"], "dues" in mark, mark["serial"]) if mark else (-1,)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.remove(path)

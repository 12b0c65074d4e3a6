"""What goes into a Loop's checkpoint, and how it comes back."""

import marshal
import os
import pickle
import time

import torch

from .._hook import peers
from .._hook.patching import with_value
from .._hook.process import Process
from .._state import randomness, settings, tensors
from .._state.place import rows_of
from .._state.shards import ShardWriter
from .callers import Agents, Nobody
from .contents import STATE, Contents
from .files import KEY, VERSION, Files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional

    from .._state import Parts

    Position = Dict[str, Any]

_RANDOM = ("python", "numpy", "torch", "cuda")


def _values(groups: "List[Dict[str, Any]]") -> "List[Dict[str, Any]]":
    return [{name: it[name] for name in it if name != "params"} for it in groups]


class Checkpoints:
    def __init__(self, folder: str, contents: Contents, parts: "Callable[[], Parts]") -> None:
        self.files, self.contents, self.parts = Files(os.path.abspath(folder)), contents, parts
        self.world, self.rank, process = peers.world(), peers.rank(), Process.running
        self.caller = Agents(process, self.files.folder) if process else Nobody()
        self.settings = settings.of_optimizers(contents.optimizers.values())
        self.settings["the state"] = ", ".join(sorted(contents.names()))
        self.settings["the number of weights"] = sum(it.numel() for it in contents.weights())
        # The loader's name in the script, and the rows of all ranks in a batch and in a step.
        self.data: Dict[str, Any] = {"loader": "", "batch": 0, "rows": 0}
        self.is_saving = self.is_extended = False
        # The step of the last save, until the older ones are rotated.
        self.shards, self.writing = ShardWriter(), 0
        self.position: Position = {}
        self.kept: Optional[tensors.Frozen] = None
        # Of the checkpoint that it resumes from: its record, this rank's place, and its content.
        self.resumed: Dict[str, Any] = {}
        self.place: Parts = {}
        self.content: Optional[Dict[str, Any]] = self.files.newest()
        self._resume()
        self.saved = [self.resumed.get(it, 0) for it in ("step", "epoch", "passes")]
        self.has_arrived = self.content is None

    def _resume(self) -> None:
        content, folder = self.content, self.files.folder
        step = content[KEY]["step"] if content else 0
        if not peers.are_alike(peers.unique("loop/step"), str(step)):
            raise RuntimeError(
                f"the ranks find different checkpoints in {folder}; put it on a disk that all "
                "machines share, or run under Paceline's agent with --checkpoint-dir"
            )
        if content is not None:
            self.resumed = content[KEY]
            self.data = {it: self.resumed[it] for it in self.data}
            self._compare(self.settings)
            self._load_large(content)
            self._load_own(content)
            ranks = self.resumed["ranks"]
            self.place = tensors.unstored(ranks[self.rank % len(ranks)]["place"])
        self.fingerprint = self.contents.fingerprint()
        self.caller.resumes(self.files.path(step), self.resumed)

    def _compare(self, now: "Dict[str, Any]") -> None:
        if not self.resumed or self.caller.is_of_this_run(self.resumed):
            return
        differences, is_refused = settings.differences(
            self.resumed, now, self.world, self.is_extended
        )
        path = self.files.path(self.resumed["step"])
        text = f"{path} is from another run: {'; '.join(differences)}"
        if is_refused:
            self.caller.refuse(
                text, f"to start over, use another folder or empty {self.files.folder}"
            )
        if differences:
            self.caller.warn(f"{text}, so the resume is not exact")

    def _load_large(self, content: "Dict[str, Any]") -> None:
        if content[KEY]["is_sharded"] != self.contents.is_sharded():
            path = self.files.path(content[KEY]["step"])
            raise ValueError(f"either {path} or the model is sharded, and the other is not")
        if not self.contents.is_sharded():
            return self.contents.load_whole(content)
        import torch.distributed.checkpoint as dcp

        with self._own_updates():
            state = self.contents.shards()
            dcp.load(state, checkpoint_id=self.files.shards(content[KEY]["step"]))
            self.contents.load_shards(state)

    def _own_updates(self) -> "Any":
        """To give a fresh optimizer its state, PyTorch makes a step that changes nothing."""
        return with_value(self, "is_saving", True)

    def _load_own(self, content: "Dict[str, Any]") -> None:
        ranks = content[KEY]["ranks"]
        own = ranks[self.rank]["state"] if len(ranks) == self.world else {}
        states = [own.get(name, content[name]) for name in self.contents.others]
        # A copy, as the script may change it, and it is loaded twice.
        self._load_small(content[KEY]["groups"], tensors.Frozen(states).thaw())

    def _load_small(self, groups: "List[Any]", states: "List[Any]") -> None:
        for thing, state in zip(self.contents.others.values(), states):
            thing.load_state_dict(state)
        for optimizer, own in zip(self.contents.optimizers.values(), groups):
            for group, values in zip(optimizer.param_groups, own):
                group.update(values)

    def keep_until_the_pass(self) -> None:
        """Under `steps`, the script comes by its epoch's start only after `arrive`."""
        groups = [_values(it.param_groups) for it in self.contents.optimizers.values()]
        states = [it.state_dict() for it in self.contents.others.values()]
        self.kept = tensors.Frozen([groups, states, randomness.capture()])

    def arrive(self, iterator: str) -> None:
        """At the iterator that made the checkpoint, it undoes what the script did on its way."""
        content = self.content
        if iterator == "batches" and self.kept is not None:
            (groups, states, random), self.kept = self.kept.thaw(), None
            self._load_small(groups, states)
            randomness.restore(random)
        if content is None or self.resumed["iterator"] != iterator:
            return
        self.content, self.has_arrived = None, True
        has_changed = self.contents.fingerprint() != self.fingerprint
        if self.contents.is_sharded():
            # That load is a collective.
            has_changed |= not peers.are_alike(peers.unique("loop/changed"), str(has_changed))
        if has_changed:
            self._load_large(content)
        for weight, is_trained in zip(self.contents.weights(), self.resumed["trained"]):
            weight.requires_grad_(is_trained)
        self._load_own(content)
        ranks = self.resumed["ranks"]
        if self.rank < len(ranks):
            randomness.restore(tensors.unstored(ranks[self.rank]["random"]))

    def note_data(self, loader: "Any", name: str, is_compared: bool) -> None:
        rows = rows_of(loader, self.world)
        own = settings.of_data(getattr(loader, "dataset", loader))
        found = settings.rank_0s({**own, settings.BATCH: rows // self.world})
        if is_compared:
            self._compare(found)
        if torch.is_grad_enabled():
            self.settings.update(found)
            self.data.update(loader=name, batch=rows)

    def note_step(self, rows: int, is_whole: bool) -> None:
        """`is_whole`: it is not an epoch's last, which may be short."""
        world, before = self.resumed.get("world", self.world), self.resumed.get("rows", 0)
        if is_whole and before and world != self.world and rows != before:
            why = f"a step had {before} rows on {world} ranks, and has {rows} on {self.world}"
            hint = f"use {world} ranks, or have the script accumulate more batches on fewer ranks"
            self.caller.refuse(why, hint, world)
        if is_whole:
            self.data["rows"], self.resumed["world"] = rows, self.world

    def note_skip(self) -> None:
        self.caller.note_progress()

    def expect(self, total: int) -> None:
        self.caller.expect(total)

    def rest(self, position: "Position", parts: "Optional[Parts]") -> None:
        """Between two steps. `parts` are this rank's, if they are not the present ones."""
        if self.content is not None and position["step"] == self.resumed["step"]:
            # The script reads a batch ahead, before it comes to its loop.
            return
        if self.content is not None:
            raise RuntimeError(
                f"{self.files.path(self.resumed['step'])} was saved in loop."
                f"{self.resumed['iterator']}, and the script now trains without coming there"
            )
        self._settle(waits=False)

        def note() -> None:
            self.position = position

        def save(is_asked: bool, waits: bool) -> None:
            self._save(position, parts, is_asked=is_asked, is_finished=False)
            self._settle(waits)

        self.caller.begin(self.contents, self._save_alone, self.parts)
        self.caller.rest(position["step"], parts, note, save)

    def finish(self, position: "Position") -> None:
        if self.has_arrived:
            self.caller.leave(is_finished=False)
            self._save(position, None, is_asked=False, is_finished=True)
        self._settle(waits=True)
        self.caller.leave(is_finished=True)

    def leave(self) -> None:
        self.caller.leave(is_finished=False)

    def _save(self, position: "Position", parts: "Optional[Parts]", **facts: bool) -> None:
        point = [position[it] for it in ("step", "epoch", "passes")]
        if not position["step"] or (point == self.saved and not facts["is_asked"]):
            return
        self._settle(waits=True)
        began, own = time.monotonic(), parts or {**randomness.capture(), **self.parts()}
        facts["is_finite"] = self.caller.weigh(self.contents, position["step"])
        self.contents.gather()
        ranks = [*map(marshal.loads, peers.gather("loop/parts", marshal.dumps(own)))]
        self.files.note(position["step"], {**facts, "is_sharded": self.contents.is_sharded()})
        if self.rank == 0:
            self._write(position, ranks, facts)
        if self.contents.is_sharded():
            with self._own_updates():
                state = self.contents.shards()
            folder = self.files.shards(position["step"])
            self.shards.write(state, folder, self.caller.spare_memory())
        self.saved, self.writing = point, position["step"]
        # Shards that are still to come have no size yet.
        whole = [] if self.contents.is_sharded() else [self.files.path(position["step"])]
        self.caller.note_save(time.monotonic() - began, whole)

    def _settle(self, waits: bool) -> None:
        """Once the last save is complete, older ones can go."""
        if self.writing and (waits or not self.shards.is_writing()):
            step, self.writing = self.writing, 0
            self.shards.wait()
            # Each machine may have a disk of its own.
            if os.environ.get("LOCAL_RANK", "0") == "0":
                self.files.rotate(step)

    def _save_alone(self, step: int, ranks: "List[Parts]") -> "Optional[str]":
        if os.path.exists(self.files.path(step)) or self.position["step"] != step:
            return None
        self._write(
            self.position, ranks, {"is_asked": False, "is_finished": False, "is_finite": True}
        )
        return self.files.path(step)

    def _write(self, position: "Position", ranks: "List[Parts]", facts: "Dict[str, bool]") -> None:
        def states(parts: "Parts", besides: "Parts") -> "Dict[str, Any]":
            own = (it for it in parts if it.startswith(STATE) and parts[it] != besides.get(it))
            return {it[len(STATE) :]: pickle.loads(parts[it]) for it in own}

        def of_rank(parts: "Parts") -> "Dict[str, Any]":
            random = {it: parts[it] for it in _RANDOM if it in parts}
            place = {it: parts[it] for it in parts if it not in random and not it.startswith(STATE)}
            found = {"random": tensors.stored(random), "place": tensors.stored(place)}
            return {**found, "state": states(parts, ranks[0])}

        content = {**self.contents.whole(), **states(ranks[0], {})}
        optimizers = self.contents.optimizers
        groups = [
            content[it]["param_groups"] if it in content else optimizers[it].param_groups
            for it in optimizers
        ]
        content[KEY] = {
            "version": VERSION,
            "world": self.world,
            "is_sharded": self.contents.is_sharded(),
            "command": settings.command(),
            "settings": self.settings,
            "groups": [_values(it) for it in groups],
            "trained": [it.requires_grad for it in self.contents.weights()],
            "ranks": [of_rank(it) for it in ranks],
            **position,
            **facts,
            **self.data,
            **self.caller.names(),
        }
        self.caller.before_writing()
        self.files.write(position["step"], content, self.caller.is_guarded(self.files.folder))

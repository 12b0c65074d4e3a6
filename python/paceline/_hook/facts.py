"""Tells the agent where a script saves, and which shards it may read. The other end is facts.rs."""

import os
import sys
from contextlib import suppress

from .agent import Agent, checkpoint_dir, is_partial
from .protocol import News

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Optional, Set

# As it resumes, a rank reads only its own machine's files and rank 0's, or it may read any.
OWN, ANY = "own", "any"
# The modules between a script and `note_listing`.
_PASSING = {f"{__package__}.{it}" for it in ("facts", "listings", "patching")}
_PASSING |= {"os", "glob", "pathlib", "pathlib._local", "pathlib._abc"}
# Whatever these list, they raise if a shard that they need is missing.
_KNOWN = {"paceline", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning"}

_told: "Set[str]" = set()
# The folders of --checkpoint-dir that the script lists before it saves. `None` while unwatched.
_listed: "Optional[Set[str]]" = None
_is_noting = False
# Who hears of a listing that needs every shard.
listener: "Optional[Agent]" = None


def _inside(path: "Any") -> "Optional[str]":
    """Its real path, if that is in --checkpoint-dir."""
    real, root = os.path.realpath(os.fsdecode(path)), os.path.realpath(checkpoint_dir())
    return real if f"{real}/".startswith(f"{root}/") else None


def _tell_once(agent: Agent, fact: str, more: str = "") -> None:
    if fact not in _told:
        _told.add(fact)
        agent.send(News.FACT, fact + more)


def watch_listings() -> None:
    """Call it when every listing will come to `note_listing`."""
    global _listed, _is_noting
    _listed, _is_noting = set(), bool(checkpoint_dir())


def note_listing(path: object) -> None:
    if not _is_noting or _listed is None:
        return
    with suppress(Exception):
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") in _PASSING:
            frame = frame.f_back
        is_known = frame.f_globals["__name__"].partition(".")[0] in _KNOWN
        folder = None if is_known or "rmtree" in frame.f_code.co_name else _inside(path or ".")
        _listed.update(filter(None, [folder]))
        # It may count DCP's shards, to tell whether the checkpoint is complete.
        if folder and listener and is_partial() and os.path.exists(f"{folder}/.metadata"):
            misses_files(listener)


def saved(
    agent: Agent, path: object, reads: str = "", is_file: bool = False, is_checkpoint: bool = True
) -> None:
    """As a process that trains begins to write this file or folder.

    A framework leaves `reads` to the writer of its shards. With none, the other parts are small.
    """
    global _is_noting
    if not checkpoint_dir() or not isinstance(path, (str, os.PathLike)) or "://" in str(path):
        return
    _is_noting, real = False, _inside(path)
    if real is None:
        if is_checkpoint:
            _tell_once(agent, "elsewhere ", os.fsdecode(path))
        return
    is_blind = _listed is None or (is_file and os.path.dirname(real) in _listed)
    if reads:
        _tell_once(agent, f"reads {ANY if is_blind else reads}")


def loaded(agent: Agent, file: object) -> None:
    """A script that loads the shards that it finds would not notice that one is missing."""
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if _is_noting and _listed and isinstance(path, (str, os.PathLike)):
        if os.path.dirname(_inside(path) or "") in _listed:
            misses_files(agent)


def misses_files(agent: Agent) -> None:
    """Without every shard, this rank might go on from something else and raise no error."""
    _tell_once(agent, "reads listed")


def sizes(agent: Agent, least_ranks: int, ranks: int) -> str:
    """It keeps its batch on any number of ranks from the least on that divides `ranks`."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    text = f"{-(-least_ranks // here)} {ranks // here}" if ranks % here == 0 else ""
    if text:
        agent.send(News.FACT, f"sizes {text}")
    return text


def last_finite(agent: Agent, step: int, path: str) -> None:
    """With no path, there is none any more."""
    agent.send(News.FACT, f"finite {step} {path}")

"""A framework's own save call, which writes a folder. It holds the files that it replaces."""

import os
from contextlib import suppress

from . import drafts
from .file_saves import write_file
from .journal import encode, header
from .listings import OURS
from .saves import Call, Saves, date_of, real_path, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Optional


def begin_folder(
    saves: Saves, target: object, marker: str = "", **facts: object
) -> "Optional[Call]":
    """For a framework's own call. It writes `marker` once all of its ranks have written theirs."""
    path, journal = real_path(target), saves.journal
    if path is None or journal.is_off:
        return None
    if any(f"{path}/".startswith(f"{it.path}/") for it in saves.folders):
        return None
    if journal.name_of(path) is None:
        outside = ValueError(f"{path} is not in {journal.root}")
        journal.agent.give_up("guard a save outside --checkpoint-dir", outside)
        return None
    names = os.listdir(path) if os.path.isdir(path) else []
    is_new = all(it.startswith(OURS) for it in names) and not os.path.ismount(path)
    is_new = is_new and path != journal.root and not f"{os.getcwd()}/".startswith(f"{path}/")
    has_room = not names or bool(journal.root) or drafts.has_room(path, size_of([path]))
    marker = marker and os.path.normpath(f"{path}/{marker}")
    if marker and journal.name_of(marker):
        facts["marker"] = journal.name_of(marker), date_of(marker)
    call = saves.open(path)
    call.is_collective, call.has_room = bool(facts.get("is_collective")), has_room
    line = saves.begin(call, None if is_new else 0, f',"declared":{encode(facts)}')
    call.lines = "" if journal.root else f"{header(journal.id_of(0), journal.rank)}\n{line}\n"
    saves.folders.append(call)
    saves.mark(call)
    if "marker" in facts and journal.rank == 0:
        saves.hold(marker, call, drafts.copy)
    return call


def open_in_folder(saves: Saves, target: object) -> None:
    """A framework is about to open this file, and to write it in place."""
    path = real_path(target)
    outer = saves.folder_around(path) if path else None
    if not path or not outer:
        return
    outer.opened.append(path)
    if not os.path.exists(path):
        call = saves.open(path, outer)
        saves.begin(call, None)
        saves.end(call, has_raised=False)
    else:
        # An empty file takes its place, so the old one is held as any that a call replaces.
        write_file(saves, path, lambda _: None, follows_links=True)


def end_folder(saves: Saves, call: "Optional[Call]", has_raised: bool) -> None:
    with saves.lock:
        if call not in saves.folders:
            return
        saves.folders.remove(call)
    for it in call.opened:
        saves.fence.sign(it)
    saves.end(call, has_raised)
    if not has_raised:
        saves.pass_if_overtaken(call)
    traces = [] if saves.journal.root else call.traces
    if has_raised and call.has_replaced:
        # Until the next step shows that the script has got over it.
        saves.traces += traces
        return
    if call.is_collective and traces and not has_raised:
        # Every rank is through, and the script may use the folder before they have tidied up.
        with suppress(OSError):
            ours = (it for it in drafts.listdir(call.path) if it.startswith(f"{OURS}-"))
            traces += [f"{call.path}/{it}" for it in ours if "_held_" in it or "_begun_" in it]
    for it in traces:
        drafts.discard(it)


def write_folder(saves: Saves, call: "Optional[Call]", write: "Callable[[], object]") -> object:
    has_raised = True
    try:
        result, has_raised = write(), False
        return result
    finally:
        end_folder(saves, call, has_raised)

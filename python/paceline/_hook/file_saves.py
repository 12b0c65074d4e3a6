"""A call that writes one file. No kill tears that, or the file that it replaces."""

import os
import stat
import time
from contextlib import suppress

from . import drafts
from .drafts import rename
from .journal import quote
from .listings import open_files
from .patching import with_argument
from .saves import Call, Saves, date_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Optional

    # Calls the writer, with another path or with the script's own.
    Write = Callable[[Optional[str]], object]


def writer(
    original: "Callable[..., object]", arguments: "Any", options: "Any", place: int, name: str
) -> "Write":
    """For a call that has its path in this argument."""

    def write(draft: "Optional[str]") -> object:
        given = (
            with_argument(arguments, options, place, name, draft) if draft else (arguments, options)
        )
        return original(*given[0], **given[1])

    return write


def write_file(
    saves: Saves,
    target: object,
    write: "Write",
    follows_links: bool,
    is_whole: bool = False,
    link: str = "",
) -> object:
    """Has the file written as a draft and renamed, unless the script could tell."""
    if saves.is_making_data() and not saves.folders:
        result = write(None)
        saves.ended_at = time.monotonic()
        return result
    text = os.fsdecode(target) if isinstance(target, (str, os.PathLike)) else "://"
    old = os.lstat(text) if os.access(text, os.F_OK, follow_symlinks=False) else None
    if old and stat.S_ISLNK(old.st_mode) and follows_links:
        return write_file(saves, os.path.realpath(text), write, False, is_whole, text)
    parent, slash, name = text.rpartition("/")
    if "://" in text or not name or (old and not stat.S_ISREG(old.st_mode)):
        return write(None)
    try:
        # The script may rename the folder meanwhile.
        folder = os.open(parent + slash or ".", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return write(None)
    try:
        path = f"{os.readlink(f'/proc/self/fd/{folder}').rstrip('/')}/{name}"
        if saves.journal.name_of(path) is None:
            return write(None)

        def as_spelled(draft: "Optional[str]") -> object:
            return write(draft and (parent + slash or "./") + draft.rpartition("/")[2])

        # Without us, such a writer would tear the old file, and a restart would not go unnoticed.
        stepped_at = saves.steps.date_of_step() if old and (follows_links or link) else 0
        return _write_file(saves, folder, path, old, as_spelled, is_whole, link, stepped_at)
    finally:
        os.close(folder)


def _write_file(
    saves: Saves,
    folder: int,
    path: str,
    old: "Optional[os.stat_result]",
    write: "Write",
    is_whole: bool,
    link: str,
    stepped_at: int,
) -> object:
    was = None if old is None else old.st_mtime_ns
    saves.fence.check(path)
    outer, made = saves.folder_around(path), saves.levels_made(path)
    if outer and old:
        outer.has_replaced = True
    call, has_raised, draft = saves.open(path, outer), True, None
    try:
        if not saves.unrenamable or os.fstat(folder).st_dev not in saves.unrenamable:
            draft = _draft(saves, call, old, outer, f"{made}_{stepped_at}", link)
        facts = f',"made":{made},"stepped_at":{stepped_at}' + ',"is_whole":true' * is_whole
        if draft is not None:
            saves.begin(call, was, f'{facts},"draft":{quote(draft.rpartition("/")[2])}')
            blank = old and drafts.stamp(draft)
            try:
                result = write(draft)
                drafts.date_apart(draft, was)
                has_raised = not _commit(saves, call, folder, draft, outer)
            except BaseException as error:
                if not _give_up_draft(saves, call, draft, blank, outer, error):
                    raise
            finally:
                drafts.remove_stub(draft)
        if has_raised:
            saves.begin(call, was, facts)
            result, has_raised = write(None), False
            drafts.date_apart(path, was)
        return result
    finally:
        # On a mounted bucket, a new date may cut the file off from whoever has it open.
        is_left = has_raised or (draft is None and path in open_files())
        date = date_of(path) if is_left else saves.sign(path)
        saves.since = saves.since or date or 0
        saves.end(call, has_raised, date)


def _draft(
    saves: Saves,
    call: Call,
    old: "Optional[os.stat_result]",
    outer: "Optional[Call]",
    facts: str,
    link: str,
) -> "Optional[str]":
    """Its name tells what it is part of, in case the journal is lost with its machine."""
    (parent, _, name), journal = call.path.rpartition("/"), saves.journal
    facts = f"{journal.id_of(call.count)}_{facts}_{saves.since}_{call.step}_{journal.rank}"
    draft = f"{parent}/{drafts.name_for(name, link, f'{facts}_{journal.token}{call.number}')}"
    # torch names its archive in another way if the path is not ASCII.
    if link and (max(link) < "\x80") != (max(draft) < "\x80"):
        return None
    if old is None:
        return draft
    # As from tempfile: whoever has made it, or holds it open, expects the bytes in that file.
    if not old.st_size or not os.access(call.path, os.W_OK) or call.path in open_files():
        return None
    why: Optional[str]
    if old.st_nlink > 1 and not journal.root:
        why = "it has other hard links"
    elif not (outer.has_room if outer else journal.root or drafts.has_room(parent, old.st_size)):
        why = "its disk has no room for a second"
    else:
        why = drafts.create_like(draft, call.path, old)
    if why is None:
        return draft
    _cannot_keep(saves, call.path, why)
    return None


def _cannot_keep(saves: Saves, path: str, why: str) -> None:
    error = OSError(f"{path} is overwritten in place, as {why}; a kill would tear it")
    saves.journal.agent.give_up("keep the last good checkpoint during a save", error)


def _replace(
    saves: Saves, call: Call, outer: "Optional[Call]", put: "Callable[[], object]"
) -> None:
    if outer or saves.journal.root:
        saves.replace(call.path, outer or call, put)
    else:
        put()


def _commit(saves: Saves, call: Call, folder: int, draft: str, outer: "Optional[Call]") -> bool:
    """False if the file must be written again, in place."""
    saves.fence.check(call.path)
    names = draft.rpartition("/")[2], call.path.rpartition("/")[2]
    try:
        _replace(saves, call, outer, lambda: rename(*names, src_dir_fd=folder, dst_dir_fd=folder))
    except OSError as error:
        if drafts.is_not_offered(error):
            saves.unrenamable.add(os.fstat(folder).st_dev)
            saves.journal.cannot_rename(os.path.dirname(call.path))
        drafts.discard(names[0], folder)
        # If the script has removed the folder meanwhile, the file has gone with it.
        return not os.path.isdir(os.path.dirname(draft))
    return True


def _give_up_draft(
    saves: Saves,
    call: Call,
    draft: str,
    blank: object,
    outer: "Optional[Call]",
    error: BaseException,
) -> bool:
    """The writer has raised. True to try again in place, as the draft may be the trouble.

    `blank` is the draft's stamp from before, if it is to replace a file.
    """
    was_opened = drafts.stamp(draft) not in (None, blank)
    is_full = bool(blank) and drafts.ran_out_of_room(draft, error)
    if is_full or not was_opened or not isinstance(error, Exception):
        with suppress(OSError):
            # The writer may have it open still, and so hold on to its room.
            os.truncate(draft, 0)
        drafts.discard(draft)
        # A draft's name may be too long, or on SMB, which has no backslash in names.
        return isinstance(error, Exception) and not (is_full and saves.journal.root)
    # A script that catches the error finds what the writer left. One that dies of it does not.
    with suppress(OSError):
        is_held = outer or saves.journal.root or call.path in saves.destroyed
        if blank and not is_held and not drafts.is_on_fuse(call.path):
            saves.destroyed[call.path] = os.open(call.path, os.O_RDONLY), call.count
        drafts.date_apart(draft, date_of(call.path))
        _replace(saves, call, outer, lambda: rename(draft, call.path))
    drafts.discard(draft)
    return False


def write_opened(
    saves: Saves, path: str, write: "Callable[[], object]", was_loaded: bool
) -> object:
    """For a file that the script has opened, and so has emptied before we knew of it."""
    is_a_frameworks = any(path in it.opened for it in saves.folders)
    if is_a_frameworks or saves.journal.name_of(path) is None or not os.path.isfile(path):
        return write()
    is_known = saves.fence.dates.pop(path, None) is not None or was_loaded
    call, has_raised = saves.open(path, saves.folder_around(path)), True
    try:
        saves.begin(call, 0 if is_known else None, f',"made":{saves.levels_made(path)}')
        if saves.journal.root:
            copy = saves.kept(path, "copy")
            # A second write in one step finds it moved.
            if os.path.exists(copy):
                saves.hold(path, call, lambda _, held: drafts.link_or_move(copy, held))
        elif is_known:
            _cannot_keep(saves, path, "the script opens it before torch.save")
        result, has_raised = write(), False
        saves.sign(path)
        if saves.journal.root:
            saves.opened.add(path)
        return result
    finally:
        saves.end(call, has_raised)

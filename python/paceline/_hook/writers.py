"""What each framework writes when it saves, and how the files that it replaces are kept."""

import fnmatch
import os
import shutil
from contextlib import suppress

from .listings import open_files
from .patching import around
from .process import Process
from .record import SAVING, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Optional, Sequence

    from .saves import Saves

# The files that each writes in place. Whatever else they write goes through torch.save.
_TRAINER_FILES = ["trainer_state.json", "model*.safetensors", "adapter_model.safetensors"]
_DCP_FILES = [".metadata", "__*.metadata", "__*.distcp"]
# Leaves room for our endings.
_LONGEST_NAME = 240


def _cannot_keep(saves: "Saves", path: str, why: str) -> None:
    error = OSError(f"{path} is overwritten in place, as {why}; a kill would tear it")
    saves.process.agent.give_up("keep the last good checkpoint during a save", error)


def _is_replaceable(saves: "Saves", path: str) -> bool:
    """If not, the writer meets the same file and the same errors as it would without us."""
    folder, name = os.path.split(path)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        return False
    if not os.path.lexists(path):
        return os.access(folder, os.W_OK)
    if not os.path.isfile(path) or not os.access(path, os.W_OK):
        return False
    old = os.stat(path)
    # As from tempfile: whoever has made it, or holds it open, expects the bytes in that very file.
    if old.st_size == 0 or path in open_files():
        return False
    if old.st_dev != os.stat(folder).st_dev or not os.access(folder, os.W_OK):
        _cannot_keep(saves, path, "it cannot be renamed")
    elif saves.given is None and shutil.disk_usage(folder).free < old.st_size * 1.1:
        _cannot_keep(saves, path, "its disk has no room for a second")
    else:
        return True
    return False


def _save_file(
    saves: "Saves",
    path: str,
    write: "Callable[[Optional[str]], object]",
    is_alone: bool = False,
    step: "Optional[int]" = None,
) -> object:
    """Has the file written elsewhere, and renames it into place."""
    try:
        is_new, is_replaceable = saves.is_new(path), _is_replaceable(saves, path)
    except OSError as error:
        saves.process.agent.give_up("guard a save", error)
        return write(None)
    if not is_replaceable and not os.path.isfile(path):
        return write(None)
    draft: Optional[str] = None

    def prepare(record: Record) -> None:
        nonlocal draft
        # A folder under --checkpoint-dir may be another mount.
        if (
            is_replaceable
            and os.stat(record.folder).st_dev == os.stat(os.path.dirname(path)).st_dev
        ):
            draft = record.draft_for(path)
        record.add(path, is_new, is_stable=draft is not None)

    record = saves.begin(path, prepare, is_alone, step)
    with saves.calling(record, proves=is_alone):
        if record is None or draft is None:
            return write(None)
        result = write(draft)
        if os.path.isfile(path):
            try:
                old = os.stat(path)
                with suppress(OSError):
                    shutil.copymode(path, draft)
                    os.chown(draft, old.st_uid, old.st_gid)
                record.keep_by_link(path)
            except OSError as error:
                saves.process.agent.give_up("keep the checkpoint before the last", error)
        shutil.move(draft, path)
        return result


def torch_save(process: Process, module: "Any") -> None:
    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        target = arguments[1] if len(arguments) > 1 else options.get("f")
        is_path = isinstance(target, (str, os.PathLike))
        saves = process.saves()
        path = saves and saves.resolve(target if is_path else getattr(target, "name", None))

        def write(draft: "Optional[str]") -> object:
            if draft is None:
                return original(*arguments, **options)
            if "f" in options:
                return original(*arguments, **{**options, "f": draft})
            return original(arguments[0], draft, *arguments[2:], **options)

        if saves is None or not path:
            return write(None)
        if is_path:
            return _save_file(saves, path, write)
        if saves.is_inside_a_writer(path) or not os.path.isfile(path):
            return write(None)
        if path in saves.saved_paths:
            _cannot_keep(saves, path, "the script opens it before torch.save")
        saves.saved_paths.add(path)
        record = saves.begin(path, lambda record: record.add(path, is_new=True, is_stable=False))
        with saves.calling(record, proves=False):
            return write(None)

    around(module, "save", save)


def lightning(process: Process, module: "Any") -> None:
    """Each of its files is a whole checkpoint."""

    def save(original: "Callable[..., object]", checkpoint: "Any", filepath: object) -> object:
        saves = process.saves()
        path = saves and saves.resolve(filepath)
        if saves is None or not path:
            return original(checkpoint, filepath)
        step = checkpoint.get("global_step") if type(checkpoint) is dict else None
        return _save_file(
            saves,
            path,
            lambda draft: original(checkpoint, draft or filepath),
            is_alone=True,
            step=step if type(step) is int else None,
        )

    around(module, "_atomic_save", save)


def _matching(folder: str, patterns: "Sequence[str]") -> "List[str]":
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for pattern in patterns for name in fnmatch.filter(names, pattern)]


def _begin_folder(
    process: Process, find: "Callable[[], object]", prepare: "Callable[[Record, str], None]"
) -> "Optional[Record]":
    saves = process.saves()
    if saves is None:
        return None
    try:
        wanted = find()
        folder = saves.resolve(wanted)
    except Exception as error:
        process.agent.give_up("guard a save", error)
        return None
    if folder is None and saves.given and isinstance(wanted, (str, os.PathLike)):
        outside = ValueError(f"{os.fsdecode(wanted)} is not in {saves.given}")
        process.agent.give_up("guard a save outside --checkpoint-dir", outside)
    return None if folder is None else saves.begin(folder, lambda it: prepare(it, str(folder)))


def _call(
    process: Process, record: "Optional[Record]", proves: bool, call: "Callable[[], object]"
) -> object:
    saves = process.saves()
    if saves is None:
        return call()
    with saves.calling(record, proves):
        return call()


def _add_folder(record: Record, folder: str, old_files: "List[str]") -> None:
    """A new one is set aside as a whole, so it must hold nothing but this checkpoint."""
    name = os.path.basename(folder)
    is_empty = not os.path.isdir(folder) or not os.listdir(folder)
    is_numbered = str(record.step) in name and not old_files
    record.add(folder, folder != record.root and (is_empty or is_numbered), is_stable=True)


def trainer(process: Process, module: "Any") -> None:
    def save(
        original: "Callable[..., object]", trainer: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        def find() -> str:
            run = trainer._get_output_dir(trial=options.get("trial", [*rest, None, None][1]))
            return os.path.join(run, f"checkpoint-{trainer.state.global_step}")

        def prepare(record: Record, folder: str) -> None:
            # Each rank comes at its own time, and the marker is the last that any of them writes.
            _add_folder(record, folder, _matching(folder, _TRAINER_FILES[:1]))
            record.ranks = trainer.args.world_size
            record.mark(SAVING)
            if trainer.args.should_save:
                for old in _matching(folder, _TRAINER_FILES):
                    record.keep_by_rename(old)

        record, saves = _begin_folder(process, find, prepare), process.saves()
        has_failed, is_the_only_one = True, False
        try:
            result, has_failed = original(trainer, *rest, **options), False
            if record is not None and trainer.args.should_save:
                # By now another rank can lack only its random state, which is better than step 0.
                is_the_only_one = len(_matching(os.path.dirname(find()), ["checkpoint-*"])) == 1
            return result
        finally:
            if saves is not None:
                saves.end(record, has_failed, proves=is_the_only_one)

    around(module.Trainer, "_save_checkpoint", save)


def deepspeed(process: Process, module: "Any") -> None:
    def save(
        original: "Callable[..., object]", engine: "Any", *rest: "Any", **options: "Any"
    ) -> object:
        given = {**dict(zip(["save_dir", "tag"], rest)), **options}

        def find() -> str:
            tag = f"global_step{engine.global_steps}" if given.get("tag") is None else given["tag"]
            return os.path.join(given["save_dir"], str(tag))

        def prepare(record: Record, folder: str) -> None:
            _add_folder(record, folder, _matching(folder, ["*_states.pt"]))
            record.is_sharded = True
            latest = os.path.join(os.path.realpath(given["save_dir"]), "latest")
            if engine.global_rank == 0 and latest.startswith(record.root):
                record.add(latest, is_new=not os.path.lexists(latest), is_stable=False)
                record.keep_pointer(latest)

        record = _begin_folder(process, find, prepare)
        return _call(process, record, True, lambda: original(engine, *rest, **options))

    around(module.DeepSpeedEngine, "save_checkpoint", save)


def dcp(process: Process, module: "Any") -> None:
    def begin(writer: object, checkpoint_id: object) -> "Optional[Record]":
        def prepare(record: Record, folder: str) -> None:
            old_files = _matching(folder, _DCP_FILES)
            _add_folder(record, folder, old_files)
            record.is_sharded = True
            record.mark(SAVING)
            # Another rank's shard may be this very save's, and an export replaces no shard.
            replaces = type(writer).__name__ in ("FileSystemWriter", "NoneType")
            own = _matching(folder, [f"__{record.rank}_*.distcp"])
            for old in own if replaces and getattr(writer, "overwrite", True) else []:
                record.keep_by_rename(old)

        return _begin_folder(
            process, lambda: checkpoint_id or getattr(writer, "path", None), prepare
        )

    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        writer, saves = options.get("storage_writer") or arguments[1], process.saves()
        path = saves and saves.resolve(getattr(writer, "path", None))
        is_async = saves and path and saves.is_being_written_elsewhere(path)
        record = None if is_async else begin(writer, None)
        return _call(process, record, True, lambda: original(*arguments, **options))

    def async_save(original: "Callable[..., Any]", *arguments: object, **options: object) -> object:
        record = begin(options.get("storage_writer"), options.get("checkpoint_id"))
        saves = process.saves()
        if record is None or saves is None:
            return original(*arguments, **options)
        try:
            result = original(*arguments, **options)
        except BaseException:
            saves.end(record, has_failed=True, proves=False)
            raise
        saves.end_with(record, getattr(result, "upload_completion", result))
        return result

    around(module, "_save_state_dict", save)
    if hasattr(module, "async_save"):
        around(module, "async_save", async_save)

"""torch.distributed.checkpoint."""

import glob

from .._hook import facts, peers
from .._hook.agent import is_partial
from .._hook.folder_saves import begin_folder, end_folder, open_in_folder, write_folder
from .._hook.patching import Patches, argument, with_value
from .._hook.process import Process
from .._hook.saves import Call, Saves, real_path
from . import dcp_lending, weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Optional


def _is_of_all(options: "Dict[str, Any]") -> bool:
    """Otherwise its list of shards is not on rank 0's disk, or only some ranks can lend."""
    group = options.get("process_group")
    is_whole = group is None or group.size() == peers.world()
    return is_whole and not (options.get("no_dist") or options.get("coordinator_rank"))


def _reads(state: object, is_plain: bool) -> str:
    """Of a tensor that several ranks have, any one of them writes the only copy."""
    may_borrow = is_plain and dcp_lending.replicated_bytes(state) < dcp_lending.MOST_BYTES // 2
    return facts.OWN if may_borrow else facts.ANY


def _begin(
    saves: Saves, state: object, writer: object, options: "Dict[str, Any]"
) -> "Optional[Call]":
    folder = options.get("checkpoint_id") or getattr(writer, "path", None)
    is_collective = options.get("use_collectives", True)
    # Another writer, such as Hugging Face's, has other files.
    is_plain = writer is None or type(writer).__name__ == "FileSystemWriter"
    if saves.journal.root:
        facts.saved(saves.journal.agent, folder, _reads(state, is_plain and _is_of_all(options)))
    marker = ".metadata" if is_collective and is_plain else ""
    return begin_folder(saves, folder, marker, is_collective=is_collective, is_sharded=True)


def saver(patches: Patches, process: Process, module: "Any") -> None:
    # By folder, the asynchronous saves that no thread has taken up yet.
    waiting: Dict[object, Call] = {}

    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        saves, writer = process.saving(), argument(arguments, options, 1, "storage_writer")
        if saves is None:
            return original(*arguments, **options)
        names = ["process_group", "coordinator_rank", "no_dist", "planner", "use_collectives"]
        options_given = {**dict(zip(names, arguments[2:])), **options}
        call = waiting.pop(real_path(getattr(writer, "path", None)), None)
        state = argument(arguments, options, 0, "state_dict")
        if call is None:
            call = _begin(saves, state, writer, options_given)
        elif saves.journal.root:
            # Only now have its objects given their states.
            facts.saved(process.agent, call.path, _reads(state, is_plain=True))
        return write_folder(saves, call, lambda: original(*arguments, **options))

    def async_save(original: "Callable[..., Any]", *arguments: object, **options: "Any") -> object:
        saves, state = process.saving(), argument(arguments, options, 0, "state_dict")
        weights.check_trained(process)
        call = saves and _begin(saves, state, options.get("storage_writer"), options)
        if not saves or not call:
            return original(*arguments, **options)

        def end(has_raised: bool) -> None:
            if waiting.get(call.path) is call:
                del waiting[call.path]
            end_folder(saves, call, has_raised)

        waiting[call.path] = call
        try:
            # Another process will write this rank's shards, and we will not see it open them.
            if getattr(options.get("async_checkpointer_type"), "name", "") == "PROCESS":
                for shard in glob.glob(f"{glob.escape(call.path)}/__{process.rank}_*.distcp"):
                    open_in_folder(saves, shard)
            result = original(*arguments, **options)
        except BaseException:
            end(has_raised=True)
            raise
        future = getattr(result, "upload_completion", result)
        future.add_done_callback(lambda _: end(future.cancelled() or bool(future.exception())))
        return result

    patches.around(module, "_save_state_dict", save)
    if hasattr(module, "async_save"):
        patches.around(module, "async_save", async_save)


def files(patches: Patches, process: Process, module: "Any") -> None:
    def opening(*arguments: object, **options: object) -> None:
        saves = process.saves()
        if saves is not None and "w" in argument(arguments, options, 2, "mode"):
            open_in_folder(saves, argument(arguments, options, 1, "path"))

    # PyTorch 2.2 opens them itself.
    if hasattr(module, "FileSystem"):
        patches.before(module.FileSystem, "create_stream", opening)


def loader(patches: Patches, process: Process, module: "Any") -> None:
    def loaded(_: object, *arguments: object, **options: object) -> None:
        reader = argument(arguments, options, 1, "storage_reader")
        process.loads.loaded(getattr(reader, "path", None), None, is_state=True)

    def load(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        reader = argument(arguments, options, 1, "storage_reader")
        group = argument(arguments, options, 2, "process_group")
        is_plain = type(reader).__name__ == "FileSystemReader"
        if argument(arguments, options, 4, "no_dist") or not (is_plain and is_partial()):
            return original(*arguments, **options)
        own = reader.read_data

        def read_data(plan: object, planner: object) -> object:
            return dcp_lending.read_data(lambda: own(plan, planner), reader, plan, group)

        with with_value(reader, "read_data", read_data):
            return original(*arguments, **options)

    def watched(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        try:
            return original(*arguments, **options)
        except BaseException:
            # The script may catch that, and go on without what a missing shard had.
            if is_partial():
                facts.misses_files(process.agent)
            raise

    patches.around(module, "_load_state_dict", load)
    patches.around(module, "_load_state_dict", watched)
    patches.after(module, "_load_state_dict", loaded)


def states(patches: Patches, process: Process, module: "Any") -> None:
    """To give a fresh optimizer its state, it makes a step that changes nothing."""
    patches.around(module, "_init_optim_state", process.steps.uncounted)


PATCHES = {
    "torch.distributed.checkpoint.state_dict_saver": saver,
    "torch.distributed.checkpoint.filesystem": files,
    "torch.distributed.checkpoint.state_dict_loader": loader,
    "torch.distributed.checkpoint.state_dict": states,
}

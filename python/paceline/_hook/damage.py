"""Tells whether an exception proves that a checkpoint's file is truncated or corrupt.

Running out of memory, a missing class or a changed model proves nothing.
"""

import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

# The functions that read a checkpoint, each with its variable for the file or the folder.
_READERS = {
    ("torch/serialization.py", "load"): "f",
    ("safetensors/torch.py", "load_file"): "filename",
    ("transformers/trainer_callback.py", "load_from_json"): "json_path",
    ("checkpoint/state_dict_loader.py", "_load_state_dict"): "storage_reader",
}
_PROOFS = re.compile(
    "PytorchStreamReader failed(?!.*alloc)|EOFError|JSONDecodeError|unexpected EOF"
    "|invalid load key|pickle data was truncated|Invalid magic number"
    "|SafetensorError.*deserializing header|Errno 22"
)
_BEGINNINGS = (b"PK\x03\x04", b"\x80")


def _path(value: object) -> "Optional[str]":
    for it in (value, getattr(value, "path", None), getattr(value, "name", None)):
        if isinstance(it, (str, os.PathLike)):
            return os.fsdecode(it)
    return None


def _is_no_pickle(path: str) -> bool:
    with open(path, "rb") as file:
        return not file.read(4).startswith(_BEGINNINGS)


def damaged_path(error: "Optional[BaseException]") -> "Optional[str]":
    path, words = None, ""
    for _ in range(5):
        if error is None or isinstance(error, MemoryError):
            break
        words, trace = f"{type(error).__name__}: {error}", error.__traceback__
        while trace is not None:
            frame, trace = trace.tb_frame, trace.tb_next
            place = ("/".join(frame.f_code.co_filename.split("/")[-2:]), frame.f_code.co_name)
            path = _path(frame.f_locals.get(_READERS.get(place, ""))) or path
        if path is not None:
            is_proven = _PROOFS.search(words) or ("Unpickling" in words and _is_no_pickle(path))
            if is_proven:
                return os.path.realpath(path)
        error = error.__cause__ or error.__context__
    return None

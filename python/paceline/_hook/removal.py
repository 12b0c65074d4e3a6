"""A script may remove --checkpoint-dir, as Keras does, while the agent writes in it."""

import errno
import os
import shutil

from .patching import argument, around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_TRIES = 20


def retry_removals(checkpoint_dir: str) -> None:
    def remove(rmtree: "Callable[..., object]", *arguments: object, **options: object) -> object:
        path: Any = argument(arguments, options, 0, "path")
        folder = os.path.realpath(os.fsdecode(path))
        has_ours = f"{os.path.realpath(checkpoint_dir)}/".startswith(f"{folder}/")
        for _ in range(_TRIES * has_ours):
            try:
                return rmtree(*arguments, **options)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.ENOENT) or not os.path.isdir(folder):
                    raise
        return rmtree(*arguments, **options)

    around(shutil, "rmtree", remove)

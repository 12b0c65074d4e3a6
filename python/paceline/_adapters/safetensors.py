"""The files of safetensors, which native code writes."""

from .._hook.file_saves import write_file, writer
from .._hook.patching import Patches, argument
from .._hook.process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def files(patches: Patches, process: Process, module: "Any") -> None:
    def save(original: "Callable[..., object]", *arguments: object, **options: object) -> object:
        saves, write = process.saving(), writer(original, arguments, options, 1, "filename")
        path = argument(arguments, options, 1, "filename")
        return write_file(saves, path, write, follows_links=False) if saves else write(None)

    def loaded(content: object, *arguments: object, **options: object) -> None:
        process.loads.loaded(argument(arguments, options, 0, "filename"), content)
        # `from_pretrained` copies the tensors itself, and such a file has nothing but weights.
        process.loads.restored_weights(content)

    patches.around(module, "save_file", save)
    patches.after(module, "load_file", loaded)


PATCHES = {"safetensors.torch": files}

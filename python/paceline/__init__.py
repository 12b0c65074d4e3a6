"""Paceline inside the script's process. The agent provides this package, and so does pip."""


def __getattr__(name: str) -> object:
    """`Loop` needs PyTorch, which the hook must not import."""
    if name != "Loop":
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    from .loop import Loop

    return Loop


TYPE_CHECKING = False
if TYPE_CHECKING:
    from .loop import Loop as Loop

"""Installs Paceline's hook, and then steps aside for any other sitecustomize."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline._hook.process import Process


def _install() -> "Process":
    from paceline import _adapters
    from paceline._hook.process import Process

    process = Process()
    _adapters.watch(process)
    return process


def _chain() -> None:
    """Leaves sys.path as it would have been, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _start_cold() -> None:
    try:
        _install().start()
    except Exception:
        pass
    _chain()


def _start_warm(order: str) -> None:
    try:
        from paceline._hook.warm import Parking

        process = _install()
        parking = Parking(process, order)
    except BaseException:
        # Python would go on to the script, outside any attempt.
        os._exit(1)
    try:
        with parking.preloader.noting_reads():
            _chain()
    finally:
        parking.park()
        try:
            process.start(is_warm=True)
            parking.check_the_script()
        except Exception:
            pass


if "PACELINE_HOOK_PARK" in os.environ:
    _start_warm(os.environ.pop("PACELINE_HOOK_PARK"))
else:
    _start_cold()

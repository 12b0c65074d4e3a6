"""Writes down all that a script can see of how it was started, and then ends as it is told to."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path


def in_a_child(queue):
    queue.put([__name__, os.environ["PACELINE_ATTEMPT"], os.environ["MASTER_PORT"]])


def main():
    was_imported = "preloaded" in sys.modules
    import preloaded  # noqa: F401

    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    child = context.Process(target=in_a_child, args=(queue,))
    child.start()
    assert queue.get() == ["__mp_main__", os.environ["PACELINE_ATTEMPT"], os.environ["MASTER_PORT"]]
    child.join()

    seen = {
        "main": [__name__, __file__, getattr(__spec__, "name", None), sorted(globals())],
        "argv": sys.argv,
        "path": sys.path,
        "finders": [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
        "folder": os.getcwd(),
        "variables": sorted(os.environ),
        "files": len(os.listdir("/proc/self/fd")),
        "signals": [str(signal.getsignal(number)) for number in [signal.SIGINT, signal.SIGTERM]],
        "priority": [os.nice(0), Path("/proc/self/oom_score_adj").read_text()],
        "depth": sys._getframe(1).f_back and sys._getframe(2).f_code.co_name,
    }
    attempt = os.environ["PACELINE_ATTEMPT"]
    Path(f"seen-{attempt}").write_text(json.dumps(seen))
    print(f"attempt {attempt} is {'warm' if was_imported else 'cold'}", flush=True)
    while not Path(f"end-{attempt}").exists():
        time.sleep(0.02)
    if attempt == "1":
        raise ValueError("a bad batch")
    sys.exit(7)


if __name__ == "__main__":
    main()

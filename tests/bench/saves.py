"""A worker whose rank 0 saves whenever the file save-N appears, and reports after each.

The first save has BENCH_FILES files of BENCH_BYTES each. Later ones leave those as they are.
"""

import itertools
import os
import time
from pathlib import Path

import torch

FOLDER, rank = Path(os.environ["BENCH"]), int(os.environ["RANK"])
FILES, BYTES = int(os.environ["BENCH_FILES"]), int(os.environ["BENCH_BYTES"])
BLOCK = 1 << 26


def write_files():
    # Under another name, as the watch would take the first of them for a checkpoint.
    folder = Path("out/data" if BYTES >= BLOCK else "out/data.tmp")
    folder.mkdir()
    if BYTES >= BLOCK:
        # Views of one block, so that 10 GiB need no such memory.
        block = torch.randint(256, (BLOCK,), dtype=torch.uint8).numpy()
        torch.save([torch.from_numpy(block[:]) for _ in range(BYTES // BLOCK)], "out/data/base.pt")
    else:
        for number in range(FILES):
            (folder / str(number)).write_bytes(os.urandom(BYTES))
        folder.rename("out/data")


optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0)
for save in itertools.count():
    optimizer.step()
    (FOLDER / "reports").write_text(f"{rank} {os.getpid()} {os.getppid()}\n")
    while not (FOLDER / f"save-{save}").exists():
        time.sleep(0.1)
    if rank == 0:
        if save == 0:
            write_files()
        torch.save(save, "out/last.pt")

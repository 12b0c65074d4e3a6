"""Says whether torch was imported before its first line, and then trains as ddp.py does."""

import os
import sys

how = "with torch imported" if "torch" in sys.modules else "cold"
print(f"attempt {os.environ['PACELINE_ATTEMPT']} began {how}")

import ddp  # noqa: E402

ddp.main()

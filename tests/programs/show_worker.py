"""Records how it was started, and says one line on each stream."""

import json
import os
import sys
from pathlib import Path

seen = {"arguments": sys.orig_argv[1:], "argv": sys.argv[1:], "variables": dict(os.environ)}
name = f"{os.environ['RANK']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}.json"
Path(os.environ["SEEN"], name).write_text(json.dumps(seen))
os.write(1, f"marker out {os.environ['RANK']}\n".encode())
os.write(2, f"marker err {os.environ['RANK']}\n".encode())
sys.exit(7 if "fail" in sys.argv else 0)

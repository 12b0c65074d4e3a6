"""What this machine has, and the environment that the jobs get on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "programs"
# Any other variable might make the agent join the cluster's job that the tests run in.
INHERITED = (
    *"PATH HOME USER LOGNAME LANG LC_ TMPDIR LD_ LIBRARY_PATH CC CXX CPATH PYTHON".split(),
    *"VIRTUAL_ENV CONDA_ CUDA_ NVIDIA_ TRITON_ NCCL_DEBUG TORCH_DIST_USE_NCCL2".split(),
)
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}


class Unfit(Exception):
    """What this machine lacks."""


class Machine:
    def __init__(self, agent, device):
        self.agent = agent.resolve()
        self.env = {name: it for name, it in os.environ.items() if name.startswith(INHERITED)}
        self.env.update(OFFLINE, OMP_NUM_THREADS="1")
        if device == "cpu":
            self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.version = self.ask(self.agent, "--version").split()[-1]
        self.facts = json.loads(
            self.ask(sys.executable, "-B", PROGRAMS / "probe.py").splitlines()[-1]
        )
        self.has_gpu = bool(self.facts["gpus"])
        if device == "cuda" and not self.has_gpu:
            torch = f"PyTorch {self.facts['torch']} in {sys.executable}"
            raise Unfit(f"{torch} sees no GPU; --device cpu runs most cases on gloo")
        if self.has_gpu and not self.facts["nccl"]:
            raise Unfit(f"PyTorch {self.facts['torch']} was built without NCCL")
        self.backend = "nccl" if self.has_gpu else "gloo"
        self.env["TEST_DEVICE"] = "cuda" if self.has_gpu else "cpu"
        self.driver = self._driver() if self.has_gpu else None
        # The version of all that a case may need, or None.
        self.has = {**self.facts["libraries"], "nvidia-smi": self.driver}

    def ask(self, *command):
        words = " ".join(map(str, command))
        try:
            done = subprocess.run(
                command, env=self.env, capture_output=True, text=True, timeout=120
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Unfit(f"`{words}` failed: {error}") from None
        if done.returncode:
            raise Unfit(f"`{words}` failed:\n{done.stderr or done.stdout}")
        return done.stdout

    def _driver(self):
        try:
            said = self.ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        except Unfit:
            return None
        return said.partition("\n")[0]

"""Fetches 2 GiB from a SeaweedFS on loopback, with the agent and with rclone."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from fleet import AGENT, PATIENCE, TARGET, free_port
from rows import ROUNDS

PROGRAMS = TARGET / "python/stores/bin"
LAYOUTS = {"1 object": 1, "8 objects": 8, "2,048 objects": 2048}
MEBIBYTES = 2048


@contextlib.contextmanager
def s3_server(folder):
    """Gives the variables that point both programs at it."""
    keys = [{"accessKey": "bench", "secretKey": "bench"}]
    identity = {"name": "bench", "credentials": keys, "actions": ["Admin"]}
    onlooker = {"name": "anonymous", "actions": ["Read", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, onlooker]}))
    parts = ["master", "volume", "filer", "s3"]
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ["", ".grpc"]}
    options = (
        "server -dir . -ip 127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB 1024"
        " -volume.max 32 -volume.preStopSeconds 0 -s3 -s3.config s3.json -s3.port.iceberg 0"
        " -master.raftHashicorp -master.electionTimeout 300ms -master.heartbeatInterval 100ms"
    )
    command = [PROGRAMS / "weed", *options.split(), *(f"-{k}={v}" for k, v in ports.items())]
    url, home = f"http://127.0.0.1:{ports['s3.port']}", {"HOME": str(folder)}
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": url}
    secrets = {"ACCESS_KEY_ID": "bench", "SECRET_ACCESS_KEY": "bench"}
    env = {f"RCLONE_CONFIG_S3_{name}": value for name, value in (remote | secrets).items()}
    env |= {f"AWS_{name}": value for name, value in secrets.items()}
    env |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true", **home}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=home, stdout=log, stderr=log)
    try:
        deadline, make = time.monotonic() + PATIENCE, [PROGRAMS / "rclone", "mkdir", "s3:bench"]
        while subprocess.run(make, env=env, capture_output=True, check=False).returncode:
            if time.monotonic() > deadline:
                raise TimeoutError((folder / "log").read_text()[-3000:])
        yield env
    finally:
        server.terminate()
        server.wait()


def measure(command, env, destination):
    """Its seconds, and its peak resident MiB."""
    shutil.rmtree(destination, ignore_errors=True)
    os.sync()
    began = time.perf_counter()
    process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE)
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - began
    assert status == 0, said
    assert sum(file.stat().st_size for file in destination.iterdir()) == MEBIBYTES << 20
    return elapsed, usage.ru_maxrss / 1024


def fetch():
    """{layout: {program: (seconds, MiB)}}."""
    results = {}
    with tempfile.TemporaryDirectory(dir=TARGET) as name, s3_server(Path(name)) as env:
        files = Path(name) / "files"
        for layout, count in LAYOUTS.items():
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            for mebibyte in range(MEBIBYTES):
                with (files / str(mebibyte % count)).open("ab") as file:
                    file.write(os.urandom(1 << 20))
            prefix = f"bench/{count}"
            upload = [PROGRAMS / "rclone", "copy", "-q", files, f"s3:{prefix}"]
            subprocess.run(upload, env=env, check=True)
            commands = {
                "paceline": [AGENT, "run", "--stage", f"s3://{prefix}={files}", "--", "/bin/true"],
                "rclone": [PROGRAMS / "rclone", "copy", f"s3:{prefix}", files],
            }
            # In turn, so that a drift of the machine meets both.
            rounds = [
                [measure(one, env, files) for one in commands.values()] for _ in range(ROUNDS)
            ]
            results[layout] = {
                program: (
                    statistics.median(both[index][0] for both in rounds),
                    max(both[index][1] for both in rounds),
                )
                for index, program in enumerate(commands)
            }
    return results

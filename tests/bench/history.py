"""A coordinator whose history has many jobs, which are copies of one real run."""

import contextlib
import json
import random
import sqlite3
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from fleet import AGENT, TARGET, free_port
from scale import COORDINATOR, running

SIZES, NAMESPACES, NODES, DAYS, REPEATS = [1000, 100_000], 50, 500, 30, 11
KEY = {"PACELINE_TOKEN": "key"}
SCRIPT = "for i in $(seq 100); do echo step $i; sleep 0.1; done; seq 100 | cut -c1-80; exit 7"


@contextlib.contextmanager
def serving(file):
    grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    key = file.with_name("key")
    key.write_text(KEY["PACELINE_TOKEN"])
    options = ["--listen", grpc, "--http", http, "--history", file, "--token-file", key]
    with running(COORDINATOR, *options) as coordinator:
        while subprocess.run(ask("history", grpc), env=KEY, capture_output=True).returncode:
            assert coordinator.poll() is None
        yield grpc, http


def ask(words, address):
    return [TARGET / "dist/paceline", *words.split(), "--coordinator", address]


def fill(file, size):
    """One job in five has failed. Each has the step times of a long run."""
    with serving(file) as (grpc, _):
        options = ["--job=a/b", f"--coordinator={grpc}", "--max-restarts=1"]
        options += [r"--progress-pattern=step (?<step>\d+)", "--", "/bin/sh", "-c", SCRIPT]
        subprocess.run([AGENT, "run", *options], env=KEY | {"PATH": "/bin"}, capture_output=True)
        subprocess.run(ask("history", grpc), env=KEY, capture_output=True, check=True)
    rng, now = random.Random(size), time.time()
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        brief, record = map(
            json.loads, db.execute("SELECT brief, record FROM documents").fetchone()
        )
        record["step_times"] = (record["step_times"] * 200)[:200]
        documents = json.dumps(brief), json.dumps(record)
        for id_ in range(2, size + 1):
            namespace, name = f"team-{rng.randrange(NAMESPACES)}", f"job-{rng.randrange(size)}"
            at, node = now - DAYS * 86400 * (1 - id_ / size), f"n{rng.randrange(NODES)}"
            row = id_, f"{namespace}/{name}", f"{id_:016x}", namespace, name, at
            db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, 'failed', ?, 1, 60, 50)", row)
            own = (it.replace("a/b", row[1]).replace(record["run"], row[2]) for it in documents)
            db.execute("INSERT INTO documents VALUES (?, ?, ?)", (id_, *own))
            visit = (
                "INSERT INTO visits VALUES (?, ?, ?, 1) ON CONFLICT DO UPDATE SET runs = runs + 1"
            )
            db.execute(visit, (at // 86400, namespace, node))
            if id_ % 5 == 0:
                db.execute(
                    "INSERT INTO incidents VALUES (?, ?, 'error', 2, ?, 'E', 0)", (id_, node, at)
                )
    return f"{namespace}/{name}"


def median_ms(work):
    def once():
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(REPEATS))


def measure(size):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        file = Path(folder, "history.db")
        job = fill(file, size)
        derive = [COORDINATOR, "namespace-key", "team-7"]
        team = {"PACELINE_TOKEN": subprocess.check_output(derive, env=KEY, text=True)}
        with serving(file) as (grpc, http):

            def command(words, env=KEY):
                return lambda: subprocess.check_output(ask(words, grpc), env=env)

            def page(view):
                url, headers = f"http://{http}/page.json?view={view}", {"Paceline-Tokens": "key"}
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return lambda: direct.open(urllib.request.Request(url, headers=headers)).read()

            work = {
                "`paceline history`": command("history"),
                "The same with a namespace's key": command("history", team),
                "`paceline history JOB`": command(f"history {job}"),
                "`paceline history --limit 1000`": command("history --limit 1000"),
                "`paceline nodes`": command("nodes"),
                "The page's history": page("history"),
            }
            times = {f"{name} (ms)": median_ms(it) for name, it in work.items()}
        return times | {"The file (MiB)": file.stat().st_size / 2**20}


def history():
    return {size: measure(size) for size in SIZES}

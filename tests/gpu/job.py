"""One agent with its ranks, as a user would start and watch it."""

import json
import re
import subprocess
import sys
import time

from machine import PROGRAMS

POLL_SECONDS = 0.2
ANSWER_SECONDS = 10
LINES_SHOWN = 50
TRACEBACK = re.compile(r"\[trainer \d+\] (\[rank\d+\]: )?(    |frame #)")


class Failure(Exception):
    """What a case found wrong."""


def expect(holds, otherwise):
    if not holds:
        raise Failure(otherwise)


def expect_equal(what, found, expected):
    expect(found == expected, f"{what}: expected {expected!r}, found {found!r}")


def expect_words(what, text, *words):
    for word in words:
        expect(word in text, f"{what} lacks {word!r}: {text}")


class Job:
    def __init__(self, run, program, options, ranks=2, restarts=0, env=None, after=None):
        """With `after`, it works in the folder that this earlier job left."""
        self.run, self.ranks, self.title = run, ranks, f"{options} -- {program}".strip()
        self.own = run.folder / str(len(run.jobs))
        self.folder = after.folder if after else self.own / "work"
        self.own.mkdir()
        self.folder.mkdir(exist_ok=True)
        self.state = ["--state-dir", self.own / "state"]
        script, *arguments = program.split()
        command = [
            *(run.machine.agent, "run", *self.state, "--advertise", "127.0.0.1"),
            *("--report", self.own / "report.json", "--termination-log", self.own / "verdict"),
            *("--procs", str(ranks), "--max-restarts", str(restarts), *options.split()),
            *("--", sys.executable, "-B", PROGRAMS / script, *arguments),
        ]
        caches = {f"{it}_CACHE_DIR": str(self.own / it) for it in ("TORCHINDUCTOR", "TRITON")}
        with open(self.own / "log", "wb") as log:
            self.agent = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**run.machine.env, **caches, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def log(self):
        return (self.own / "log").read_text(errors="replace")

    def expect_logged(self, *words):
        for word in words:
            expect(word in self.log(), f"the log lacks {word!r}")

    def expect_not_logged(self, *words):
        for line in self.log().splitlines():
            expect(not any(word in line for word in words), f"the log has: {line}")

    def ask(self, *words, seconds=ANSWER_SECONDS):
        """What a command such as `agent status` prints, or None if it gets no answer."""
        command, env = [self.run.machine.agent, *words, *self.state], self.run.machine.env
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return None
        return None if done.returncode else done.stdout

    def until(self, awaited, look):
        """Gives the first thing that `look` finds."""
        while True:
            code = self.agent.poll()
            found = look()
            if found:
                return found
            expect(code is None, f"the agent exited with code {code}, before {awaited}")
            self.run.check_time(awaited)
            time.sleep(POLL_SECONDS)

    def status_when(self, awaited, holds):
        def look():
            status = json.loads(self.ask("status", "--json") or "null")
            return status if status and holds(status) else None

        return self.until(awaited, look)

    def status_at(self, step):
        return self.status_when(f"step {step}", lambda status: (status["step"] or 0) >= step)

    def hears(self, name):
        """The ranks and the case tell each other things by making empty files."""
        self.until(f"a rank said {name!r}", (self.folder / name).exists)

    def tell(self, name):
        (self.folder / name).touch()

    def exits(self):
        self.until("the job's end", lambda: self.agent.poll() is not None)
        return self.agent.returncode

    def report(self):
        return json.loads((self.own / "report.json").read_text())

    def succeeds(self, restarts=0):
        expect_equal("the agent's exit code", self.exits(), 0)
        self.expect_not_logged("the Python hook cannot")
        report = self.report()
        expect_equal("the number of restarts", report["restarts"], restarts)
        return report

    def fails(self, kind, rank):
        """Gives the cause."""
        expect(self.exits() != 0, "the job succeeded")
        return expect_cause(self.report()["verdict"]["cause"], kind, rank)

    def results(self):
        """What each rank wrote at its end."""
        paths = (self.folder / f"result-{rank}.json" for rank in range(self.ranks))
        return [json.loads(path.read_text()) for path in paths]

    def evidence(self):
        # The ranks' tracebacks would crowd out the agent's own words.
        lines = [it for it in self.log().splitlines() if not TRACEBACK.match(it)][-LINES_SHOWN:]
        if self.agent.poll() is None:
            stacks = self.ask("stacks", seconds=3) or "no answer"
            lines += ["agent stacks:", *stacks.splitlines()[:LINES_SHOWN]]
        return "\n  | ".join([f"agent run {self.title}", *lines])

    def kill(self):
        """The kernel then ends the agent's ranks."""
        self.agent.kill()
        self.agent.wait()


def expect_cause(cause, kind, rank):
    found = (cause["kind"], cause["rank"])
    expect_equal(f"the kind and the rank of {cause['summary']!r}", found, (kind, rank))
    return cause

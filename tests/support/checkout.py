"""A throwaway project, driven as a user drives it: through the command line and Nox."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from support import forked, needs, quick

NOXFILE = "import matrixkit\n\nmatrixkit.register_sessions()\n"
# Generous, as it only bounds a test that has already gone wrong.
TIMEOUT = 240
_READING_COMMANDS = ("list", "show", "check", "doctor", "report", "why", "schema", "ci")
_NOT_INHERITED = ("CI", "GITHUB_", "NOX", "HF_TOKEN", "HF_HUB_CACHE", "FORCE_COLOR", "CUDA_")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def exits(self, status):
        assert self.status == status, f"exit status {self.status}, not {status}:\n{self.text}"
        assert "matrixkit/cli/" not in self.err, self.err
        return self


def wait_for(condition, what="the condition", seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def finished(process):
    streams = process.communicate(timeout=TIMEOUT)
    return CommandResult(
        process.returncode, *((each or b"").decode(errors="replace") for each in streams)
    )


class Checkout:
    def __init__(self, root: Path, machine: Path):
        """Checkouts with the same `machine` folder share leases and a Hub cache."""
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        self.env |= {"MATRIXKIT_LOCK_DIR": str(machine / "locks"), "HF_HOME": str(machine / "hf")}
        self._started = []

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))
        return self

    def configure(self, text="", **sections):
        """Write matrixkit.yaml from YAML text, top-level keys, or both, and a noxfile."""
        added = yaml.safe_dump(sections, sort_keys=False) if sections else ""
        self.write({"matrixkit.yaml": textwrap.dedent(text).strip("\n") + "\n" + added})
        return self if (self.root / "noxfile.py").exists() else self.write({"noxfile.py": NOXFILE})

    def start(self, module, *words, env=None, **popen):
        options = {"cwd": self.root, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **popen}
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, words)],
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
        self._started.append(process)
        return process

    def matrixkit(self, *words, **options):
        if quick.is_on() and not options and words and words[0] in _READING_COMMANDS:
            return self._look(*words)
        return finished(self.start("matrixkit", *words, **options))

    def piped(self, text, module, *words):
        """Run a command with this text as its input."""
        done = subprocess.run(
            [sys.executable, "-m", module, *words],
            cwd=self.root,
            env=self.env,
            input=text,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        return CommandResult(done.returncode, done.stdout, done.stderr)

    def _look(self, *words):
        """Run a command that only reads. Starting Python would be most of its cost."""
        same_code = self.env.get("PYTHONPATH") == os.environ.get("PYTHONPATH")
        if same_code and type(self) is Checkout:
            return CommandResult(*forked.run(list(map(str, words)), self.root, self.env, TIMEOUT))
        return finished(self.start("matrixkit", *words))

    def run(self, *words, **options):
        return self.matrixkit("run", *words, **options)

    def nox(self, *words, **options):
        return finished(self.start("nox", *words, **options))

    def ids(self, *words):
        return self._look("list", *words).exits(0).out.splitlines()

    def report(self, *runs):
        done = self._look("report", *runs, "--format", "json")
        assert done.out, done.err
        return json.loads(done.out)

    def cells(self, *runs):
        """The report's cells by id, each with its last log's text as `output`."""
        report = self.report(*runs)
        for cell in report["cells"]:
            log = Path(report["path"], cell["log"] or "none")
            cell["output"] = log.read_text(errors="replace") if log.is_file() else None
        return {cell["id"]: cell for cell in report["cells"]}

    def debug_log(self):
        """Where the latest run, if it had -v, wrote that."""
        return Path(self.report()["path"], "provenance/debug.log")

    def statuses(self, *runs):
        return {cell["id"]: cell["status"] for cell in self.report(*runs)["cells"]}

    def git(self, *words):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        command = [needs.program("git"), *identity, "-c", "commit.gpgsign=false", *map(str, words)]
        done = subprocess.run(command, cwd=self.root, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, message="change"):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "-b", "main")
            (self.root / ".git/info").mkdir(exist_ok=True)
            (self.root / ".git/info/exclude").write_text("__pycache__/\n.nox/\n")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGTERM)
                try:
                    process.communicate(timeout=15)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
            elif process.stdout and not process.stdout.closed:
                _show_unread(process)


def _show_unread(process):
    """For the report of a test that waited in vain, as its command had ended early."""
    with suppress(subprocess.TimeoutExpired, ValueError):
        streams = filter(None, process.communicate(timeout=1))
        print(f"{process.args} ended with {process.returncode}:")
        print(b"".join(streams).decode(errors="replace")[-4000:])

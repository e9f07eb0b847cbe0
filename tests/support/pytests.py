"""Real releases of pytest, run with matrixkit's hooks as in a cell, and what is collected."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

from matrixkit.agent.masking import Secrets
from matrixkit.executors.python_hooks import hook_files
from matrixkit.judge.cases.collector import CaseCollector, Collected
from matrixkit.model.settings import Settings
from matrixkit.record.cases import read_cases
from support.checkout import TIMEOUT
from support.nox_releases import fetched

# Each is installed over this environment's pytest and xdist.
RELEASES = {
    "7": ["pytest==7.4.4", "pytest-rerunfailures", "pytest-subtests"],
    "8": ["pytest==8.3.5", "pytest-rerunfailures", "pytest-subtests"],
    "newest": ["pytest", "pytest-rerunfailures", "pytest-cov", "pyfakefs"],
}


def install(release, folder):
    return fetched(RELEASES[release], folder)


@dataclass
class Ran:
    status: int
    output: str
    collected: Collected
    cases: dict

    @property
    def statuses(self):
        return {name: case.status for name, case in self.cases.items()}


def collect(record, *, sessions=(), junit=None, secrets=(), workspace="/workspace"):
    """Return what is collected from those files, and each case by its name."""
    settings = Settings(workspace=workspace, junit=tuple(junit or ()))
    with CaseCollector(settings, Secrets(secrets)) as collector:
        for path in sessions:
            with path.open("rb") as content:
                collector.add_pytest(content, 0)
        for name, path in (junit or {}).items():
            with path.open("rb") as content:
                collector.add_junit(name, content, 0)
        collected = collector.finish(record, "cases.jsonl")
    return collected, {case.name: case for case in read_cases(record / "cases.jsonl")}


class Job:
    def __init__(self, folder, packages=None):
        self.folder = folder
        self.root = folder / "project"
        self._packages = [packages] if packages else []
        for name in ("project", "hooks", "results", "stacks"):
            (folder / name).mkdir()
        for name, text in hook_files("cell").items():
            (folder / "hooks" / name).write_text(text)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return self

    def run(self, script, *, hooks=True, secrets=()):
        """Run a shell script, in which `pytest` and `python` are this job's."""
        paths = [self.folder / "hooks"] * hooks + self._packages
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(map(str, paths))}
        commands = 'python() { "$0" "$@"; }; pytest() { "$0" -m pytest "$@"; }; '
        done = subprocess.run(
            ["sh", "-c", commands + script, sys.executable],
            cwd=self.root,
            env={**env, "TMPDIR": str(self.folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TIMEOUT,
        )
        sessions = list(self.folder.glob("results/pytest-*"))
        junit = {path.name: path for path in self.root.glob("junit*.xml")}
        found = collect(
            self.folder, sessions=sessions, junit=junit, secrets=secrets, workspace=str(self.root)
        )
        for path in [*sessions, *junit.values(), self.folder / "cases.jsonl"]:
            path.unlink(missing_ok=True)
        return Ran(done.returncode, done.stdout, *found)

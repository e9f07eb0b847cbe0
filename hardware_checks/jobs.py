"""Starting the program in `cell`, as a cell of the real matrixkit command or on its own."""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hardware_checks.cell import problem

_STEP_SECONDS = 90
_STOP_SECONDS = 15


class CheckError(Exception):
    """What was seen is wrong."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


@dataclass(frozen=True)
class Place:
    """Where cells run: on the host, or in a container."""

    name: str
    python: str
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class VisibleDevices:
    """What the program found on its devices."""

    count: int
    identities: list[str]
    checksums: list[str]


class Job:
    """One run of the program. `process` is matrixkit, or else the program itself."""

    def __init__(self, folder: Path, process: subprocess.Popen[bytes], deadline: float) -> None:
        self.folder = folder
        self.process = process
        self._deadline = deadline

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    @property
    def has_computed(self) -> bool:
        return (self.folder / "seen.json").exists()

    @property
    def is_alive(self) -> bool:
        """Whether the program is running, whatever has become of matrixkit."""
        with (self.folder / "alive").open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def seen(self) -> VisibleDevices:
        """Wait for its computation, and check the result."""
        self.wait_until(lambda: self.has_computed, "compute")
        seen = VisibleDevices(**json.loads((self.folder / "seen.json").read_text()))
        expected = problem.expected_checksum(self.folder.name)
        is_correct = len(seen.checksums) >= seen.count and set(seen.checksums) <= {expected}
        require(is_correct, f"the computation gave a wrong result on {seen.identities}")
        return seen

    def require_waiting_for(self, obstacle: str) -> None:
        """Require that matrixkit says it is waiting for this, and has not started the cell."""

        def has_started() -> bool:
            return self.is_alive or self.has_computed

        self.wait_until(lambda: obstacle in self.output or has_started(), "say why it waits")
        require(not has_started(), "a cell started on a device that was in use")

    def send_command(self, name: str) -> None:
        (self.folder / name).touch()

    def exit_status(self) -> int:
        self.wait_until(lambda: self.process.poll() is not None, "end")
        return self.process.returncode

    def finish(self) -> None:
        self.send_command("finish")
        require(self.exit_status() == 0, f"{self.folder.name} did not pass:\n{self.output}")

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = min(self._deadline, time.monotonic() + _STEP_SECONDS)
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                raise CheckError(f"{self.folder.name} did not {what}:\n{self.output}")
            time.sleep(0.05)


class Project:
    """A throwaway project. It shares the machine's leases, as any other does."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self.folder, self.deadline = folder, deadline
        self._root, self._exchange = folder / "project", folder / "exchange"
        self._exchange.mkdir()
        program = Path(__file__).with_name("cell")
        shutil.copytree(program, self._root / "cell", ignore=shutil.ignore_patterns("__pycache__"))
        self._jobs: list[Job] = []

    def cell(self, name: str, kind: str, place: Place, **settings: Any) -> Job:
        """Start `matrixkit run` on one cell. Each job is a run of its own."""
        folder = self._new_folder(name)
        suite = {
            "accelerator": kind,
            "busy_timeout": "60s",
            "infra_retries": 0,
            "run": shlex.join([place.python, "-m", "cell", kind, str(folder)]),
            **place.settings,
            **settings,
        }
        if "image" in suite:
            suite["mounts"] = [*suite.get("mounts", ()), f"{folder}:{folder}"]
        config = self._root / f"{folder.name}.yaml"
        config.write_text(json.dumps({"suites": {folder.name: suite}}))
        options = ["--config", str(config), "--output", str(self._record(folder))]
        return self._start(folder, [sys.executable, "-m", "matrixkit", "run", *options], {})

    def foreign_process(
        self, name: str, kind: str, python: str, env: Mapping[str, str], share: float = 0.0
    ) -> Job:
        """Start the program with no matrixkit."""
        folder = self._new_folder(name)
        return self._start(folder, [python, "-m", "cell", kind, str(folder), str(share)], env)

    def result(self, job: Job) -> dict[str, Any]:
        """Wait for the run to end, and get its cell from the JSON report."""
        job.exit_status()
        config, record = self._root / f"{job.folder.name}.yaml", self._record(job.folder)
        words = ["report", str(record), "--format=json", f"--config={config}"]
        command = [sys.executable, "-m", "matrixkit", *words]
        done = subprocess.run(
            command, cwd=self._root, env=self._environment(), capture_output=True, timeout=30
        )
        require(done.stdout, f"matrixkit left no record:\n{job.output}")
        return dict(json.loads(done.stdout)["cells"][0])

    def stop_all(self) -> None:
        running = [job for job in self._jobs if job.process.poll() is None]
        for job in self._jobs:
            job.send_command("finish")
        for job in running:
            job.process.terminate()
        for job in running:
            try:
                job.process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                job.process.kill()
        self._jobs.clear()

    def _environment(self) -> dict[str, str]:
        # With CI set, missing hardware would be an error, and could not be told from broken.
        env = {k: v for k, v in os.environ.items() if k != "CI" and not k.startswith("GITHUB_")}
        return {**env, "HF_HOME": str(self.folder / "hub"), "PYTHONUNBUFFERED": "1"}

    def _record(self, folder: Path) -> Path:
        return self.folder / "records" / folder.name

    def _new_folder(self, name: str) -> Path:
        # The name is also the seed of the computation.
        folder = self._exchange / f"{name}-{secrets.token_hex(3)}"
        folder.mkdir()
        # For an image with a user of its own. The folders above keep other people out.
        folder.chmod(0o777)
        (folder / "alive").touch()
        (folder / "alive").chmod(0o644)
        return folder

    def _start(self, folder: Path, command: list[str], env: Mapping[str, str]) -> Job:
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=self._root,
                env={**self._environment(), **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._jobs.append(Job(folder, process, self.deadline))
        return self._jobs[-1]

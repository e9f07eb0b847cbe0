"""Scratch projects, timed commands, and rounds in which the contenders take turns."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import yaml

IMAGE = "matrixkit-base:bookworm"
OURS = "matrixkit"
Samples = dict[str, list[float]]


def tool(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def nox(pattern: str, *more: str) -> list[str]:
    return [tool("nox"), "-s", f"examples({pattern})", *more]


def docker_run(*command: str) -> list[str]:
    return ["docker", "run", "--rm", IMAGE, *command]


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.peak_megabytes:.0f} MB at most"


class Project:
    def __init__(self, root: Path, **config: Any) -> None:
        self.root = root
        root.mkdir(parents=True)
        self.env = {name: value for name, value in os.environ.items() if name != "CI"}
        self.env |= {"MATRIXKIT_LOCK_DIR": str(root.parent / "locks")}
        self.env |= {"HF_HOME": str(root.parent / "hf")}
        self.write(".gitignore", "__pycache__/\n.nox/\n")
        if config:
            self.configure(**config)
            self.write("noxfile.py", "import matrixkit\n\nmatrixkit.register_sessions()\n")

    def configure(self, **config: Any) -> None:
        self.write("matrixkit.yaml", yaml.safe_dump(config, sort_keys=False))

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def commit(self) -> str:
        who = ("-c", "user.name=bench", "-c", "user.email=bench@example.invalid")
        for words in (["init", "-q"], ["add", "-A"], [*who, "commit", "-qm", "edit"]):
            self.seconds(["git", *words])
        return self.output(["git", "rev-parse", "HEAD"]).strip()

    def output(self, command: Sequence[str]) -> str:
        self.seconds(command, keeps_output=True)
        return self.last_output

    @property
    def last_output(self) -> str:
        """That of the last command with `keeps_output`."""
        return (self.root.parent / "output.log").read_text()

    def report(self) -> Any:
        command = [sys.executable, "-m", "matrixkit", "report", "--format=json"]
        done = subprocess.run(command, cwd=self.root, env=self.env, capture_output=True)
        return json.loads(done.stdout)

    def seconds(self, command: Sequence[str], status: int = 0, keeps_output: bool = False) -> float:
        return self.usage(command, status, keeps_output).seconds

    def usage(self, command: Sequence[str], status: int = 0, keeps_output: bool = False) -> Usage:
        """By default, standard output is thrown away, for every contender alike."""
        errors = self.root.parent / "errors.log"
        output = self.root.parent / "output.log" if keeps_output else Path(os.devnull)
        started = time.perf_counter()
        with output.open("wb") as out, errors.open("wb") as log:
            process = subprocess.Popen(command, cwd=self.root, env=self.env, stdout=out, stderr=log)
            _, ending, used = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(ending)
        if process.returncode != status:
            problem = f"{' '.join(command)} exited with {process.returncode}"
            raise SystemExit(f"{problem}:\n{errors.read_text()[-2000:]}")
        return Usage(seconds, used.ru_maxrss / 1000)


def interleaved(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> Samples:
    """Each goes first in turn, so that a slow minute does not fall on one of them."""
    samples: Samples = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        at = number % len(names)
        for name in (*names[at:], *names[:at]):
            samples[name].append(contenders[name]())
    return samples


def spread(values: Sequence[float], unit: str = "s") -> str:
    middle = f"{median(values):.4g} {unit}"
    return f"{middle} ({min(values):.3g} to {max(values):.3g})" if len(set(values)) > 1 else middle


def rows(samples: Samples) -> list[str]:
    ours = median(samples[OURS])
    return [
        f"  {name:34}{spread(values):30}"
        + ("" if name == OURS else f"{OURS} takes {ours / median(values):.2f}× as long")
        for name, values in samples.items()
    ]

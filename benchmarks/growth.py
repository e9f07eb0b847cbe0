"""How time and memory grow when the work is ten times the usual size."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import IMAGE, Project, Usage, nox
from benchmarks.races import noisy_project, printing, write_tests


def _log(root: Path, megabytes: int) -> Usage:
    return noisy_project(root, megabytes).usage(nox("s"))


def _tests(root: Path, count: int) -> Usage:
    project = Project(root, suites={})
    # In a container, pytest is no child of ours, and its memory is not counted as ours.
    write_tests(project, count)
    suite = {"image": IMAGE, "setup": "pip install pytest", "pipefail": False}
    suite["run"] = ["python -m pytest -q tests", printing(count // 50)]
    project.configure(suites={"s": suite}, keep={"runs": 1})
    used = project.usage(nox("s"))
    (cases,) = root.glob(".matrixkit/runs/*/cells/*/*.jsonl")
    if len(cases.read_bytes().splitlines()) != count:
        raise SystemExit(f"{cases} does not have {count} tests")
    return used


def _cells(root: Path, count: int) -> Usage:
    suite = {"image": IMAGE, "run": "true", "matrix": {"n": list(range(count))}}
    return Project(root, suites={"s": suite}).usage(nox("s/*"))


def _files(root: Path, count: int) -> Usage:
    project = Project(root, suites={"s": {"image": IMAGE, "run": "true"}})
    for number in range(count):
        project.write(f"src/{number // 50}/{number}.py", f"{number}\n" * 100)
    project.commit()
    return project.usage(nox("s"))


def _checkpoint(root: Path, megabytes: int) -> Usage:
    size = megabytes * 10**6
    write = f'head -c {size} /dev/zero > "$MATRIXKIT_OUTPUT/weights"'
    read = f'test "$(wc -c < "$MATRIXKIT_INPUTS/write/weights")" = {size}'
    suites = {"write": {"run": write}, "read": {"run": read, "needs": "write"}}
    return Project(root, defaults={"image": IMAGE}, suites=suites).usage(nox("read"))


def _runs(root: Path, count: int) -> Usage:
    suite = {"image": IMAGE, "run": "true", "matrix": {"n": list(range(20))}}
    project = Project(root, suites={"s": suite}, keep={"runs": 1000})
    project.seconds(nox("s/*"))
    (first,) = (root / ".matrixkit/runs").iterdir()
    for number in range(count - 1):
        copy = shutil.copytree(first, first.with_name(f"20000101-000000-{number:06x}"))
        for path in copy.rglob("*.json"):
            path.write_text(path.read_text().replace(first.name, copy.name))
    # The first run after them adds the copies to the history.
    project.seconds(nox("s/0"))
    return project.usage(nox("s/0"))


# What is counted, the usual number of them, and the work.
GROWTH: dict[str, tuple[str, int, Callable[[Path, int], Usage]]] = {
    "log": ("MB of log", 200, _log),
    "tests": ("tests, and 20 kB of log each", 10_000, _tests),
    "cells": ("no-op cells", 200, _cells),
    "files": ("source files", 5000, _files),
    "checkpoint": ("MB from cell to cell", 500, _checkpoint),
    "runs": ("stored runs", 50, _runs),
}


def grow(name: str, scratch: Path) -> Iterator[str]:
    what, usual, work = GROWTH[name]
    for size in (usual, usual * 10):
        used = work(scratch / str(size), size)
        yield f"  {f'{size:,} {what}':40}{used}"

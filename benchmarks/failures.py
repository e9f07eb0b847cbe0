"""What red cells cost: their device time, and the wait for the first of them."""

from __future__ import annotations

import itertools
import random
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.harness import IMAGE, OURS, Project, Samples, interleaved, nox, tool
from benchmarks.packages import pytest_image
from benchmarks.races import POOL, weekly_cells

_FIRST_RELEASE = "9f2cfc6"
# An hour is cut to 100 s, which keeps the default timeout's ratio to a cell of five minutes.
_TIMEOUT, _CRASH_TIMEOUT = "100s", "1.7s"
_STEP_SECONDS, _FAULT_STEP = 0.5, 2
_TRAIN = f"""
import multiprocessing, sys, time

def train(rank, barrier, steps, fault):
    for step in range(1, steps + 1):
        time.sleep({_STEP_SECONDS})
        if fault == "rank" and rank == 1 and step == {_FAULT_STEP}:
            raise KeyError("labels")
        barrier.wait()
        if rank == 0:
            is_nan = fault == "nan" and step >= {_FAULT_STEP}
            print("step", step, "loss", "nan" if is_nan else 2 / step, flush=True)

ranks, steps, fault = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
barrier = multiprocessing.Barrier(ranks)
for rank in range(ranks):
    multiprocessing.Process(target=train, args=(rank, barrier, steps, fault)).start()
"""
_CELLS, _RED, _SHUFFLES = 40, 2, 10


def _faults() -> dict[int, str]:
    """By the cell's number. Seeded, as the cells are."""
    rng, cells = random.Random(1), weekly_cells()
    hanging = rng.sample([n for n, (devices, _) in enumerate(cells) if devices > 1], 2)
    diverging = rng.sample([n for n in range(len(cells)) if n not in hanging], 2)
    return {**dict.fromkeys(hanging, "rank"), **dict.fromkeys(diverging, "nan")}


def _bad_week(root: Path, **settings: str) -> Project:
    cells = {}
    for number, (devices, seconds) in enumerate(weekly_cells()):
        args = [str(devices), str(round(seconds / _STEP_SECONDS)), _faults().get(number, "none")]
        cells[f"c{number}"] = {"devices": devices, "args": args}
    suite = {"image": IMAGE, "accelerator": "bench", "run": "python train.py", **settings}
    checks = {"forbid": "loss nan", "timeout": _TIMEOUT, "matrix": {"cell": cells}}
    project = Project(root, accelerators=POOL, suites={"s": {**suite, **checks}})
    project.write("train.py", _TRAIN)
    return project


def _device_seconds(project: Project, command: list[str]) -> float:
    project.seconds(command, status=1)
    cells = project.report()["cells"]
    if {n for n, cell in enumerate(cells) if cell["status"] != "passed"} != _faults().keys():
        raise SystemExit("other cells are red than those with a fault")
    return float(sum(len(cell["device_ids"]) * cell["seconds"] for cell in cells))


def bad_week(scratch: Path, rounds: int) -> Samples:
    """Of the 16 weekly cells, two print a NaN and two lose a rank after 1 s: device-seconds"""
    ours = _bad_week(scratch / "ours", crash_timeout=_CRASH_TIMEOUT)
    samples = interleaved(rounds, {OURS: lambda: _device_seconds(ours, nox("s/*"))})

    source = scratch / "first-release"
    archive = ["git", "archive", "--output", f"{source}.tar", _FIRST_RELEASE, "matrixkit"]
    subprocess.run(archive, check=True)
    shutil.unpack_archive(f"{source}.tar", source)
    theirs = _bad_week(scratch / "theirs")
    theirs.env["PYTHONPATH"] = str(source)
    # Most of its time is the timeouts, so it runs once.
    released = _device_seconds(theirs, [sys.executable, "-m", "matrixkit", "run"])

    until_fault = _FAULT_STEP * _STEP_SECONDS
    cells = enumerate(weekly_cells())
    useful = sum(devices * (until_fault if n in _faults() else s) for n, (devices, s) in cells)
    return {**samples, f"commit {_FIRST_RELEASE}": [released], "the useful work": [useful]}


def first_failure(scratch: Path, rounds: int) -> Samples:
    """2 of 40 pytest cells of 2 s were red last time, and two run at once: time to a failure"""
    rng, numbers = random.Random(1), itertools.count()
    test = "import os, time\n\ndef test_it():\n    time.sleep(2)\n"
    test += f"    assert int(os.environ['MATRIX_N']) >= {_RED}\n"
    with pytest_image(scratch) as image:

        def shuffled(project: Project) -> Project:
            suite = {"image": image, "accelerator": "bench", "devices": 4, "run": "pytest -q"}
            matrix = {"n": rng.sample(range(_CELLS), _CELLS)}
            project.configure(accelerators=POOL, suites={"s": {**suite, "matrix": matrix}})
            project.write("test_it.py", test)
            return project

        def until_failure(project: Project) -> float:
            return shuffled(project).seconds([tool("matrixkit"), "run", "-x"], status=1)

        def in_config_order() -> float:
            # With no history, cells of one size start in that order.
            return until_failure(Project(scratch / f"new-{next(numbers)}"))

        ours = shuffled(Project(scratch / "ours"))
        ours.seconds([tool("matrixkit"), "run"], status=1)
        samples = interleaved(rounds, {OURS: lambda: until_failure(ours)})
        baseline = [in_config_order() for _ in range(_SHUFFLES)]
    print(f"  in config order, {min(baseline):.3g} to {max(baseline):.3g} s")
    return {**samples, f"config order, mean of {_SHUFFLES}": [fmean(baseline)]}

"""Finding the commit that broke one test: `blame`, against `git bisect run`."""

from __future__ import annotations

import json
import random
from pathlib import Path

from benchmarks.harness import IMAGE, OURS, Project, Samples, tool
from benchmarks.packages import install_command, serving_wheels

_COMMITS = 64
# The wait stands for a second on the device.
_TESTS = """
import time

import numpy
import pytest

import model

@pytest.mark.parametrize("size", range(200))
def test_scale(size):
    time.sleep(1)
    assert model.scale(numpy.ones(size), size).sum() == size * size
"""
_GOOD = "def scale(values, size):\n    return values * size\n"
_BAD = "def scale(values, size):\n    return values * (size + (size == 137))\n"
_PYTEST = "python -B -m pytest -q -p no:cacheprovider"


def blame(scratch: Path, rounds: int) -> Samples:
    """One of 200 tests of a second each broke within 64 commits; each contender runs once"""
    with serving_wheels(scratch / "wheels") as wheels:
        install = install_command(wheels)
        suite = {"image": IMAGE, "network": "host", "setup": {"run": install, "inputs": []}}
        project = Project(scratch / "project", suites={"s": {**suite, "run": _PYTEST}})
        project.write("test_model.py", _TESTS)
        project.write("model.py", _GOOD)
        good = project.commit()
        project.seconds([tool("matrixkit"), "run"])
        culprit = _add_commits(project)
        project.seconds([tool("matrixkit"), "run"], status=1)

        ours = project.seconds([tool("matrixkit"), "blame", "s", "--json"], keeps_output=True)
        if json.loads(project.last_output)["culprit"]["after"] != culprit:
            raise SystemExit(f"blame did not name {culprit}")
        runs = len(list(project.root.glob(".matrixkit/blame/runs/*/cells")))

        in_container = ["docker", "run", "--rm", "--network=host", f"--volume={project.root}:/w"]
        in_container += ["--workdir=/w", IMAGE, "sh", "-c", f"{install} && {_PYTEST}"]
        project.seconds(["git", "bisect", "start", "HEAD", good])
        bisect = project.seconds(["git", "bisect", "run", *in_container], keeps_output=True)
        if f"{culprit} is the first bad commit" not in project.last_output:
            raise SystemExit(f"git bisect did not name {culprit}")
        steps = project.last_output.count("Successfully installed")
    print(f"  blame took {runs} runs, and git bisect {steps}")
    return {OURS: [ours], "git bisect run": [bisect]}


def _add_commits(project: Project) -> str:
    """Returns the one that breaks the test."""
    breaking = random.Random(1).randrange(_COMMITS)
    commits = []
    for number in range(_COMMITS):
        project.write("model.py", (_GOOD if number < breaking else _BAD) + f"# edit {number}\n")
        commits.append(project.commit())
    return commits[breaking]

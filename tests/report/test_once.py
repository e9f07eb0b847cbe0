"""Each result is printed once, wherever the two streams lead and whoever starts the run."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import nox_releases, quick
from support.checkout import NOXFILE, finished
from support.pseudo_terminal import in_terminal

CONFIG = """
suites:
  good: {run: "true"}
  bad: {run: "echo 'KeyError: 1'; false"}
  later: {run: "true", skip: not yet}
"""
OWN_SESSION = """
import nox

@nox.session(python=False)
def lint(session):
    session.log("Session of linting failed: no it did not")
"""
RESULTS = [("failed", "bad"), ("passed", "good"), ("skipped", "later")]


@pytest.fixture
def project(checkout):
    return checkout.write({"noxfile.py": NOXFILE + OWN_SESSION}).configure(CONFIG)


def results(text):
    return sorted(re.findall(r"^(passed|failed|skipped) {2,}(\w+)", text, re.MULTILINE))


def is_whole(text):
    return (
        text.count("matrixkit run 2") == 1
        and results(text) == RESULTS
        and "why:    KeyError: 1" in text
        and "FAILED  3 cells" in text.splitlines()[-1]
    )


@pytest.mark.parametrize("env", [{}, {"CI": "true"}])
def test_two_pipes(project, env):
    done = project.run(env=env).exits(1)
    assert is_whole(done.out)
    assert results(done.err) == []


def test_a_ci_log_has_a_result_while_other_cells_run(checkout):
    checkout.configure(suites={"quick": {"run": "false"}, "slow": {"run": "sleep 600"}})
    process = checkout.start("matrixkit", "run", "-j2", env={"CI": "true"})
    assert process.stdout.readline().startswith(b"matrixkit run ")
    assert process.stdout.readline().startswith(b"failed    quick")
    assert process.poll() is None


def test_a_summary_in_a_file_is_the_report(project, tmp_path):
    with (tmp_path / "summary").open("w") as file:
        done = project.run(stdout=file).exits(1)
    assert (tmp_path / "summary").read_text() == project.matrixkit("report").out
    assert results(done.err) == RESULTS[:2]


def test_a_terminal(project):
    quick.starts_run()
    with in_terminal([sys.executable, "-m", "matrixkit", "run"], project) as screen:
        text = screen.read()
    assert is_whole(re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", text).replace("\r", "\n"))


@pytest.mark.parametrize("has_hooks", [True, False])
@pytest.mark.parametrize("own", [[], ["lint"]])
def test_nox_repeats_none(project, tmp_path, has_hooks, own):
    if not has_hooks:
        other = nox_releases.rewritten(r"\bSessionRunner\b", "Job", tmp_path / "other")
        project.env["PYTHONPATH"] = os.pathsep.join([str(other), project.env.get("PYTHONPATH", "")])
    cells = ["examples(good)", "examples(bad)", "examples(later)"]
    words = ["--report", tmp_path / "nox.json", "-s", *own, *cells]

    done = finished(project.start("nox", *words, stderr=subprocess.STDOUT)).exits(1)

    assert is_whole(done.out)
    said = [re.sub(r"( in|, took) .*", "", each) for each in re.findall(r"nox > (.*)", done.out)]
    of_lint = [
        "Running session lint",
        "Session of linting failed: no it did not",
        "Session lint was successful.",
        "Ran 4 sessions:",
        "* lint: success",
        "* examples: see the summary below",
    ]
    assert said == (of_lint if own else [])
    sessions = json.loads((tmp_path / "nox.json").read_text())["sessions"]
    red = "failed" if has_hooks else "aborted"
    assert [each["result"] for each in sessions[-3:]] == ["success", red, "skipped"]

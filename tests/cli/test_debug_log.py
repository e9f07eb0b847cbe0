"""`-v` writes a masked debug log: in the run's record, or else on standard error."""

import re

import pytest
from support.checkout import NOXFILE

SECRET = "hunter2-is-long"
LINE = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} matrixkit[\w.]* \[", re.MULTILINE)
LOGGING_SESSION = """
import logging, os, nox

@nox.session(python=False)
def logs(session):
    try:
        raise ValueError(os.environ["TOKEN"])
    except ValueError:
        logging.getLogger("matrixkit.any").warning("planted line", exc_info=True)
"""


@pytest.fixture
def project(checkout):
    checkout.env["TOKEN"] = SECRET
    checkout.write({"noxfile.py": NOXFILE + LOGGING_SESSION})
    return checkout.configure(suites={"c": {"host": True, "secrets": "TOKEN", "run": "true"}})


@pytest.mark.parametrize("words", [("-v", "run"), ("run", "c", "--verbose")])
def test_a_run_keeps_its_log_in_the_record(project, words):
    done = project.matrixkit(*words, "--set", f"env.COPY={SECRET}").exits(0)
    text = project.debug_log().read_text()
    assert str(project.debug_log()) in done.err
    assert re.search(r"matrixkit \d\S*, Python 3", text)
    assert "env.COPY=***" in text
    assert "matrixkit.judge" in text
    assert SECRET not in text + done.text


@pytest.mark.parametrize("words", ["-v list", "list -v", "--verbose schema", "ci -v github"])
def test_other_commands_log_to_standard_error(project, words):
    project.configure(suites={"c": {"host": True, "run": "true"}}, ci={"pr": {"push": True}})
    done = project.matrixkit(*words.split())
    assert LINE.search(done.err), done.err
    assert not LINE.search(done.out)


def test_the_log_on_standard_error_is_masked(project):
    done = project.matrixkit("list", "-v", "--set", f"env.COPY={SECRET}").exits(0)
    assert "env.COPY=***" in done.err
    assert done.out == "c\n"


def test_nothing_is_logged_unless_asked_for(project):
    assert not LINE.search(project.run().exits(0).text)
    assert not project.debug_log().exists()


def test_version_can_still_be_abbreviated(project):
    assert project.matrixkit("--ver").exits(0).out.startswith("matrixkit ")


def test_under_nox_it_goes_after_the_dashes_and_masks_tracebacks(project):
    done = project.nox("-s", "logs", "examples", "--", "-v").exits(0)
    assert "matrixkit.judge" in project.debug_log().read_text()
    assert done.err.count("planted line") == 1
    assert "ValueError: ***" in done.err
    assert SECRET not in done.text


@pytest.mark.parametrize("words", ["-v -s logs examples", "-s logs -- -v"])
def test_a_v_that_is_not_ours_logs_nothing(project, words):
    done = project.nox(*words.split()).exits(0)
    assert "planted line" not in done.text
    assert not LINE.search(done.text)

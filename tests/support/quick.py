"""The pytest option `--quick`, which leaves out tests that need a server or start a run.

A test is left out at the moment it asks for either, so there is no list or marker to keep up.
"""

import os
import re
import sys

import pytest

_SERVER = "need a server"
_RUN = "start a run"
_RUN_COMMAND = re.compile(
    r"(\bmatrixkit|-m \w+)( -\S+)* (run|repro|blame)\b"
    r"|-m nox\b(?!.* (-l|--list)\b)"
    r"|-m hardware_checks\b"
)
# What the current test is left out for, if it asks.
_left_out = set()


def is_on():
    return bool(_left_out)


def needs_server():
    _leave_out_if(_SERVER)


def starts_run():
    """Call this where a run starts from a script, and so shows on no command line."""
    _leave_out_if(_RUN)


def _leave_out_if(reason):
    if reason in _left_out:
        pytest.skip(reason)


def _watch_commands(event, arguments):
    if event != "subprocess.Popen":
        return
    command_line = " ".join(map(os.fsdecode, arguments[1]))
    if _RUN_COMMAND.search(command_line):
        starts_run()


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out tests that need a server or start a run"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "smoke: starts a run, and is kept by --quick all the same")
    if config.getoption("quick"):
        sys.addaudithook(_watch_commands)
        # With PYTHONDONTWRITEBYTECODE set, each worker would rewrite every test's assertions.
        sys.dont_write_bytecode = False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _left_out.clear()
    if item.config.getoption("quick"):
        _left_out.add(_SERVER)
        if not item.get_closest_marker("smoke"):
            _left_out.add(_RUN)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Count these apart from the tests that were skipped for want of a part."""
    if report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason in (_SERVER, _RUN):
            return f"left out that {reason}", "-", "LEFT OUT"
    return None

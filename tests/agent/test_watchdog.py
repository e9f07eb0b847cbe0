"""The watchdog, under an owner that is a process of its own."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support.checkout import wait_for

from matrixkit.agent.watchdog import Watchdog

# Each run of the command logs which of the two folders are still there.
OWNER = """
import subprocess, sys
from matrixkit.agent.watchdog import Watchdog
command = ["sh", "-c", "echo ran $(ls -d first* last*) >> log; " + {then!r}]
watchdog = Watchdog(command, remove_before=["first 'one'"], remove_after=["last"], **{options!r})
{action}
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def kill_owner(tmp_path):
    """Starts an owner with a watchdog, lets it do `action`, and kills its whole process group."""
    for name in ("first 'one'", "last"):
        (tmp_path / name).mkdir()

    def kill(action="", then="true", **options):
        program = OWNER.format(action=action, then=then, options=options)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", program]
        with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as owner:
            assert owner.stdout.readline() == b"ready\n"
            assert not (tmp_path / "log").exists()
            os.killpg(owner.pid, signal.SIGKILL)

    return kill


def final_log(folder):
    wait_for(lambda: not (folder / "last").exists(), "the watchdog to finish", 30)
    assert not list(folder.glob("first*"))
    log = folder / "log"
    return log.read_text().splitlines() if log.exists() else []


def test_kill_9_runs_the_command_once_between_the_two_removals(kill_owner, tmp_path):
    kill_owner(retry_pauses=[0, 0])
    assert final_log(tmp_path) == ["ran last"]


def test_a_dismissed_watchdog_only_removes_and_does_not_linger(kill_owner, tmp_path):
    kill_owner("watchdog.dismiss()", linger=600, repeat_after=600)
    assert final_log(tmp_path) == []


@pytest.mark.parametrize(("then", "tries"), [("false", 4), ("[ $(wc -l < log) -eq 2 ]", 2)])
def test_a_failing_command_is_tried_after_each_pause(kill_owner, tmp_path, then, tries):
    kill_owner(then=then, retry_pauses=[0, 0, 0])
    assert final_log(tmp_path) == ["ran last"] * tries


@pytest.mark.parametrize(("action", "runs"), [("", 2), ("watchdog.cancel_repeat()", 1)])
def test_the_command_repeats_while_a_request_is_in_flight(kill_owner, tmp_path, action, runs):
    kill_owner(action, repeat_after=1)
    assert final_log(tmp_path) == ["ran last"] * runs


def test_a_child_that_holds_the_pipe_delays_the_command(kill_owner, tmp_path):
    child = ["sh", "-c", "sleep 1; echo submitted >> log"]
    kill_owner(f"subprocess.Popen({child}, pass_fds=[watchdog.pipe], start_new_session=True)")
    assert final_log(tmp_path) == ["submitted", "ran last"]


def test_the_last_folder_lingers(kill_owner, tmp_path):
    kill_owner(linger=1)
    final_log(tmp_path)
    assert time.time() - (tmp_path / "log").stat().st_mtime >= 0.9


def test_close_runs_the_command_with_its_variables_and_waits_for_it(tmp_path):
    env = {"PATH": os.environ["PATH"], "MARK": str(tmp_path / "mark")}
    watchdog = Watchdog(["sh", "-c", 'touch "$MARK"'], env=env)
    watchdog.close()
    assert (tmp_path / "mark").exists()
    watchdog.dismiss()
    watchdog.close()

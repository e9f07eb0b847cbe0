"""A bug in matrixkit itself exits 3, stops the work, finishes the record and keeps a traceback."""

import json
import os
import re
from pathlib import Path

import pytest
from support import nox_releases
from support.checkout import NOXFILE, finished
from support.leftovers import containers_of

SECRET = "hunter2-is-long"
# Makes the function that BUG names raise, the first time or every time that it is called.
BUG = """
    import os, pkgutil, runpy

    owner_name, _, name = os.environ["BUG"].rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)

    def planted_bug(*arguments, **named):
        if not os.environ.get("EVERY_TIME"):
            setattr(owner, name, original)
        raise ZeroDivisionError(f"with {os.environ['TOKEN']}")

    setattr(owner, name, planted_bug)
    if __name__ == "__main__":
        runpy.run_module("matrixkit", run_name="__main__")
"""
CONFIG = """
defaults: {host: true, secrets: TOKEN, pass_env: PID_FILE}
max_parallel: 2
suites:
  slow: {run: 'echo $$ > "$PID_FILE"; exec sleep 600'}
  quick: {run: 'until [ -s "$PID_FILE" ]; do sleep 0.05; done'}
  red: {run: exit 1}
  green: {run: "true"}
  prepared: {setup: echo prepared, run: "true"}
"""
IN_SCHEDULER = "matrixkit.record.writer.RecordWriter.add"
IN_WORKER = "matrixkit.run.attempt.crash_warnings"
IN_REPORTER = "matrixkit.report.live.status_line"
IN_SETUP = "matrixkit.record.writer.RecordWriter.setup_log"
IN_SUMMARY = "matrixkit.report.text.summary"
IN_PLANNING = "matrixkit.plan.project.load_project"


@pytest.fixture
def project(checkout, tmp_path):
    checkout.env |= {"TOKEN": SECRET, "PID_FILE": str(tmp_path / "pid")}
    return checkout.write({"bug.py": BUG, "noxfile.py": NOXFILE}).configure(CONFIG)


def crash(project, where, *words, **env):
    return finished(project.start("bug", *words, env={"BUG": where, **env}))


def crash_under_nox(project, where, *words):
    project.write({"noxfile.py": f"import bug\n{NOXFILE}"})
    return project.nox(*words, env={"BUG": where})


def crash_log(done):
    """Check how the command ended, and return the file that its message names."""
    done.exits(3)
    assert "Traceback" not in done.text
    assert SECRET not in done.text
    assert done.err.count("matrixkit: internal error: ZeroDivisionError: with ***") == 1, done.err
    assert re.search(r"matrixkit \d\S*, Python 3\.\d+", done.err)
    path = Path(re.search(r"traceback: (.+)", done.err)[1])
    text = path.read_text()
    assert "in planted_bug" in text
    assert "ZeroDivisionError: with ***" in text
    assert SECRET not in text
    return path


def assert_run_was_stopped(project, log):
    report = project.report()
    assert log.is_relative_to(report["path"])
    assert "crash" in json.loads(Path(report["path"], "end.json").read_text())["fault"]
    project.matrixkit("report").exits(3)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path(project.env["PID_FILE"]).read_text()), 0)
    slow = project.cells()["slow"]
    assert slow["status"] == "cancelled"
    assert "crash" in slow["reason"]


@pytest.mark.parametrize("where", [IN_SCHEDULER, IN_WORKER, IN_REPORTER])
def test_a_crash_on_any_thread_stops_the_run(project, where):
    log = crash_log(crash(project, where, "run", "slow", "quick"))
    assert_run_was_stopped(project, log)
    if where == IN_WORKER:
        assert project.cells()["quick"]["cause"] == "internal"


def test_a_scheduler_that_cannot_even_wind_down_leaves_nothing_running_or_green(project):
    crash_log(crash(project, IN_SCHEDULER, "run", "slow", "quick", EVERY_TIME="1"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path(project.env["PID_FILE"]).read_text()), 0)
    assert set(project.statuses().values()) == {"missing"}


def test_a_crash_removes_the_containers_of_its_run(project, engine, image):
    started = '"$HF_HUB_CACHE/started"'
    suites = {
        "slow": {"run": f"touch {started}; sleep 600"},
        "quick": {"run": f"until [ -e {started} ]; do sleep 0.05; done"},
    }
    project.configure(defaults={"image": image, "secrets": "TOKEN"}, max_parallel=2, suites=suites)
    crash_log(crash(project, IN_SCHEDULER, "run"))
    assert project.statuses()["slow"] == "cancelled"
    assert not containers_of(engine, project.report()["run"])


def test_a_crash_in_set_up_keeps_its_traceback(project):
    crash_log(crash(project, IN_SETUP, "run", "prepared"))
    assert project.statuses()["prepared"] in ("error", "cancelled")


@pytest.mark.parametrize("cell", ["green", "red"])
def test_a_crash_in_the_summary_is_neither_a_pass_nor_a_failure(project, cell):
    log = crash_log(crash(project, IN_SUMMARY, "run", cell))
    assert log.is_relative_to(project.report()["path"])


def test_a_crash_log_moves_aside_with_its_record(project):
    log = crash_log(crash(project, IN_WORKER, "run", "green", "--output", "out"))
    project.run("green", "--output", "out").exits(0)
    assert not log.exists()


@pytest.mark.parametrize("command", ["list", "check", "run"])
def test_without_a_record_the_traceback_is_in_the_state_folder(project, command):
    log = crash_log(crash(project, IN_PLANNING, command))
    assert log == project.root / ".matrixkit/crash.log"
    assert (log.parent / ".gitignore").exists()


def test_a_run_that_crashed_before_its_record_outdates_the_one_before(project):
    project.run("green").exits(0)
    crash_log(crash(project, IN_PLANNING, "run", "green"))
    assert "crashed" in project.matrixkit("report", env={"CI": "1"}).exits(3).text


def test_outside_a_project_the_traceback_is_on_standard_error(project):
    (project.root / "matrixkit.yaml").unlink()
    done = crash(project, "argcomplete.shellcode", "completion", "bash")
    assert done.status == 3
    assert "in planted_bug" in done.err
    assert SECRET not in done.err
    assert not (project.root / ".matrixkit").exists()


def test_a_crash_in_a_trial_ends_blame(project):
    project.configure(suites={"c": {"host": True, "run": "test ! -e broken"}}).commit()
    project.run().exits(0)
    project.write({"broken": ""}).commit()
    project.run().exits(1)
    done = crash(project, IN_SCHEDULER, "blame", "c", "--json")
    assert done.status == 3
    assert "internal error" in done.err
    assert not done.out


@pytest.mark.parametrize("hooks_fit", [True, False])
def test_a_crash_under_nox_stops_the_run(project, tmp_path, hooks_fit):
    if not hooks_fit:
        other = nox_releases.rewritten(r"\b_queue\b", "_pending", tmp_path / "other")
        project.env["PYTHONPATH"] = str(other)
    done = crash_under_nox(project, IN_SCHEDULER, "-s", "examples(slow)", "examples(quick)")
    assert_run_was_stopped(project, crash_log(done))


@pytest.mark.parametrize("where", [IN_PLANNING, "matrixkit.plan.selection.select", IN_SUMMARY])
def test_a_crash_under_nox_before_or_after_the_run(project, where):
    crash_log(crash_under_nox(project, where, "-s", "examples(green)"))


def test_errors_in_the_users_own_sessions_are_left_to_nox(project):
    own = """
import nox, threading

@nox.session(python=False)
def own(session):
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    session.notify("absent")
"""
    done = project.write({"noxfile.py": NOXFILE + own}).nox("-s", "examples(green)", "own")
    assert done.status == 1
    assert "ZeroDivisionError" in done.err
    assert "internal error" not in done.err

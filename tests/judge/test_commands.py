"""A red script names the command that failed, and never another."""

import os
import subprocess
import sys
from operator import itemgetter

import pytest
from support.command_cases import CASES, FILES
from support.places import everywhere

from matrixkit.agent.masking import Secrets
from matrixkit.executors.environment import pipefail_startup
from matrixkit.judge.commands.failed_command import failed_command
from matrixkit.model.shell import script


@pytest.fixture
def bash(tmp_path):
    """Runs a cell's script as an executor does. Returns the process, and the job's report."""
    workspace = tmp_path / "workspace"
    for name, text in FILES.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)
    (tmp_path / "bash-env").write_text(pipefail_startup(None))

    def run(commands, *, watched=True):
        made = script(commands, "bash", pipefail=watched)
        (tmp_path / "script").write_text(made.text)
        env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
            "MATRIXKIT_WORKSPACE": str(workspace),
            "BASH_ENV": str(tmp_path / "bash-env") if watched else "",
        }
        command = [*made.program, tmp_path / "script"]
        done = subprocess.run(command, cwd=workspace, env=env, capture_output=True)
        recorded = tmp_path / "failed-commands"
        lines = recorded.read_text().splitlines() if recorded.exists() else []
        return done, [f"command {line}" for line in lines]

    return run


@pytest.mark.parametrize("name", CASES)
def test_known_scripts(bash, name):
    written, expected = CASES[name]
    commands = [written] if isinstance(written, str) else written
    done, report = bash(commands)

    found = failed_command(report, "script", commands, Secrets())
    assert done.returncode != 0
    assert (found and f"{found.place}: {found.text}") == expected
    if "pipe" not in name:
        plain, _ = bash(commands, watched=False)
        assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
        assert done.stderr == plain.stderr


@pytest.mark.parametrize("options", ["-u", "-a", "-C", "-E", "-f", "-x", "-m"])
def test_a_scripts_options_change_nothing(bash, options):
    commands = [
        f"set {options}\n"
        "IFS=:; false || rc=$?; (true; false a) || true; f() { false || return; }; f || true\n"
        'echo "$_ $rc"; (cd sub; bash inner.sh) || exit'
    ]
    done, report = bash(commands)
    plain, _ = bash(commands, watched=False)

    assert (done.returncode, done.stdout, done.stderr) == (1, plain.stdout, plain.stderr)
    assert failed_command(report, "script", commands, Secrets()).place == "sub/inner.sh, line 3"


def test_scripts_leave_no_notes_for_the_job_to_keep(bash, tmp_path):
    (tmp_path / "workspace/sub.sh").write_text('(true)\n[ -z "$1" ] || exec true\n')
    done, _ = bash([f"bash sub.sh; bash sub.sh exec; ls {tmp_path}"])

    assert done.returncode == 0
    assert b"-note-" not in done.stdout


def test_a_damaged_report_names_nothing(bash):
    commands = ["true\nfalse a"]
    _, report = bash(commands)

    assert failed_command(report, "script", commands, Secrets()).line == 2
    assert failed_command(report, "script-step-1", commands, Secrets()) is None
    for at, line in enumerate(report):
        for length in range(len(line)):
            cut = [*report[:at], line[:length], *report[at + 1 :]]
            assert failed_command(cut, "script", commands, Secrets()) is None


def test_a_secret_in_a_script_is_masked_before_the_text_is_cut(bash):
    secret = "hunter2-" * 50
    commands = [f"true\nfalse --token {secret}"]
    _, report = bash(commands)

    assert failed_command(report, "script", commands, Secrets([secret])).text == "false --token ***"


def places(checkout):
    found = {name: cell["command"] for name, cell in checkout.cells().items()}
    return {
        name: each and itemgetter("script", "line", "text")(each) for name, each in found.items()
    }


@everywhere
def test_cells_and_their_steps(checkout, place):
    green = {"name": "green", "run": "false || true"}
    lint = {"name": "lint", "run": ["true", "false lint"], "keep_going": True}
    suites = {
        "silent": {"run": ["echo >/dev/null", "test -f model.bin", "true"]},
        "file": {"run": "bash inner.sh", "workdir": "sub"},
        "talks": {"run": "echo saved\nfalse"},
        "one": {"run": "false"},
        "sh": {"run": "true\nfalse | cat", "shell": "sh"},
        "steps": {"steps": [green, lint, {"name": "train", "run": "bash strict.sh"}]},
        "service": {"services": {"api": {"run": "true\nfalse api"}}, "run": "sleep 200"},
        "teardown": {"run": "true", "teardown": "true\nfalse down"},
        "setup": {"setup": ["bash last.sh"], "run": "true"},
        "slow": {"run": "false || true\nsleep 200", "timeout": "1s"},
    }
    checkout.write(FILES).configure(defaults=place, suites=suites).run().exits(1)

    assert places(checkout) == {
        "silent": (None, 2, "test -f model.bin"),
        "file": ("sub/inner.sh", 3, "false inner"),
        "talks": (None, 2, "false"),
        "one": None,
        "sh": (None, 2, "false | cat"),
        "steps": (None, 2, "false lint"),
        "service": (None, 2, "false api"),
        "teardown": None,
        "setup": ("last.sh", 3, "false last"),
        "slow": None,
    }
    cells = checkout.cells()
    silent = "'test -f model.bin' ended with exit status 1, with no output (line 2)"
    assert cells["silent"]["reason"] == silent
    assert cells["talks"]["reason"] == "saved (failed at line 2)"
    assert cells["talks"]["error"] == "saved"
    assert cells["one"]["reason"] == "exit status 1, with no output"
    assert cells["steps"]["steps"][2]["reason"] == "start (failed at strict.sh, line 3)"
    assert "'false down' ended" in " ".join(cells["teardown"]["warnings"])


def test_a_later_job_in_the_slot_does_not_take_an_earlier_ones_command(checkout):
    run = 'test "$MATRIXKIT_ATTEMPT" = 2\nkill -9 $$'
    checkout.configure(suites={"it": {"host": True, "run": run, "retries": 1}}).run().exits(1)

    assert checkout.cells()["it"]["exit_code"] == 137
    assert places(checkout) == {"it": None}

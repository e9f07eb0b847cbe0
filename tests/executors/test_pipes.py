"""A pipe hides no failure, and a script that is red under plain bash is never green."""

import os
import subprocess
import sys

import pytest
from support.pipe_cases import BIG, CASES, FILES, generated
from support.places import everywhere

from matrixkit.executors.environment import pipefail_startup

# Others can be tried with MATRIXKIT_TESTS_SEED=N.
SEED = int(os.environ.get("MATRIXKIT_TESTS_SEED", "1"))


def colours(checkout, scripts, **defaults):
    """Run each as a script that its cell starts. Returns the colours, and the cells."""
    names = {f"c{number}": name for number, name in enumerate(scripts)}
    checkout.write({f"{cell}.sh": scripts[name] + "\n" for cell, name in names.items()})
    suites = {cell: {"run": f"bash {cell}.sh"} for cell in names}
    checkout.write(FILES).configure(defaults=defaults, suites=suites).run()
    cells = {names[cell]: found for cell, found in checkout.cells().items()}
    colour = {"passed": "green", "failed": "red"}
    return {name: colour[cell["status"]] for name, cell in cells.items()}, cells


def under_plain_bash(text, folder):
    (folder / "script.sh").write_text(text + "\n")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    done = subprocess.run(["bash", "script.sh"], cwd=folder, env=env, capture_output=True)
    return "red" if done.returncode else "green"


def test_known_scripts(checkout):
    found, _ = colours(checkout, {name: text for name, (text, _) in CASES.items()}, host=True)
    assert found == {name: colour for name, (_, colour) in CASES.items()}


def test_generated_scripts_against_plain_bash(checkout, tmp_path):
    scripts = {each.text: each for each in generated(SEED, 150)}
    found, _ = colours(checkout, {text: text for text in scripts}, host=True)

    wrong = []
    for text, script in scripts.items():
        plain = under_plain_bash(text, tmp_path)
        if plain == "red" or script.must_be_red:
            expected = "red"
        elif script.must_match_bash:
            expected = plain
        else:
            continue
        if found[text] != expected:
            wrong.append(f"{found[text]} as a cell, {plain} under bash:\n{text}")
    assert not wrong, "\n\n".join(wrong)
    assert {*found.values()} == {"red", "green"}


@everywhere
def test_the_cells_own_script(checkout, place):
    scripts = {
        "nan": (BIG + "if cat big | grep -q nan; then exit 1; fi", "failed"),
        "head": ("set -e; seq 500000 | head -1", "passed"),
        "tee": ("false | tee log\necho too far", "failed"),
        "if": ("if false | tee log; then exit 1; fi", "failed"),
        "own": ("set -o pipefail; seq 500000 | head -1", "failed"),
    }
    suites = {name: {"run": text} for name, (text, _) in scripts.items()}
    suites |= {f"sh-{name}": {**suite, "shell": "sh"} for name, suite in suites.items()}
    checkout.configure(defaults=place, suites=suites).run().exits(1)

    expected = {name: scripts[name.removeprefix("sh-")][1] for name in suites}
    assert checkout.statuses() == expected
    assert "too far" not in checkout.cells()["tee"]["output"]


def test_what_cannot_be_told_apart_names_the_line_and_the_fix(checkout):
    writer = "python -c '[print(n) for n in range(99999)]' 2>/dev/null"
    _, cells = colours(checkout, {"it": f"set -e\necho start\n{writer} | head -1"}, host=True)

    assert cells["it"]["status"] == "failed"
    assert "c0.sh, line 3" in cells["it"]["reason"]
    assert "write to a file first" in cells["it"]["reason"]


def test_the_reason_is_the_failed_stages_own(checkout):
    scripts = {
        "raises": "python -c 'raise ValueError(\"bad shape\")' 2>&1 | tee log",
        "says": "sh -c 'echo 3 tests did not pass; exit 1' | tee log",
    }
    _, cells = colours(checkout, scripts, host=True)

    assert cells["raises"]["reason"] == "ValueError: bad shape"
    assert "3 tests did not pass" in cells["says"]["reason"]
    assert "c1.sh, line 1" in cells["says"]["fix"]


def test_ending_a_script_early_loses_no_output(checkout):
    script = "trap 'echo cleared up >&2' EXIT\nfalse | tee log\necho on"
    checkout.configure(suites={"s": {"host": True, "run": script}}).run().exits(1)

    output = checkout.cells()["s"]["output"]
    assert "the cell's script, line 2: a pipe hid exit status 1" in output
    assert "cleared up" in output


def test_tracing_shows_only_the_scripts_own_commands(checkout):
    script = "set -x\nf() { true | cat >/dev/null; }\ntrap true EXIT\nf\n(f)\n: &\nwait $!"
    _, cells = colours(checkout, {"it": script}, host=True)

    assert "_mk_" not in cells["it"]["output"]


@pytest.mark.parametrize("written", ["~/start.sh", "$HOME/start.sh", "$(echo ~)/start.sh"])
def test_bash_env_is_expanded_as_bash_does(checkout, place, written):
    suite = {
        **place,
        "setup": "echo 'greeting=hello' > ~/start.sh",
        "env": {"BASH_ENV": written},
        "run": ["bash -c 'echo \"$greeting\"'", "false | tee log"],
    }
    checkout.configure(suites={"s": suite}).run().exits(1)

    assert checkout.cells()["s"]["output"].startswith("hello\n")


def test_two_of_the_cells_scripts_that_run_at_once_have_separate_verdicts(tmp_path):
    (tmp_path / "bash-env").write_text(pipefail_startup(None))
    (tmp_path / "script-service-1").write_text("echo up\nread -r\nseq 500000 | head -1\n")
    (tmp_path / "script-step-1").write_text("if false | sort; then echo too far; fi\n")

    def start(name):
        return subprocess.Popen(
            ["bash", "-eo", "pipefail", tmp_path / name],
            cwd=tmp_path,
            env={"PATH": os.defpath, "BASH_ENV": str(tmp_path / "bash-env")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    with start("script-service-1") as service:
        assert service.stdout.readline() == "up\n"
        with start("script-step-1") as step:
            assert step.communicate()[0].startswith("matrixkit: the cell's script, line 1: a pipe")
        assert service.communicate("go on\n")[0] == "1\n"

    assert (step.returncode, service.returncode) == (1, 0)

"""Set-up runs when its key changes and only then, on the host and in a container."""

import secrets
from pathlib import Path

import pytest
from support.checkout import finished, wait_for


class Steps:
    """Counts the steps that ran, in the Hub cache: the one folder that both places can write."""

    def __init__(self, checkout):
        self.folder = Path(checkout.env["HF_HOME"], "hub")
        # The engine shares equal snapshots between checkouts, and so between tests.
        self._mark = secrets.token_hex(4)

    def step(self, name, then="true"):
        return f'echo {name} >> "$HF_HUB_CACHE/steps"; {then} # {self._mark}'

    def take(self):
        path = self.folder / "steps"
        names = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return sorted(names)


@pytest.fixture
def steps(checkout):
    return Steps(checkout)


def test_only_the_steps_whose_key_changed_run_again(checkout, place, steps):
    checkout.write({"requirements.txt": "jax 1\n", "example.sh": "echo one", "old.sh": ""})
    setup = [
        {"run": steps.step("system", 'test -z "$(ls -A)"'), "inputs": []},
        {"run": steps.step("install", "ls > ~/saw; cp req* ~/has"), "inputs": "requirements.txt"},
        steps.step("build", "cp example.sh built.sh"),
    ]
    run = "cat ~/saw ~/has; bash example.sh; bash built.sh; echo *.sh"
    checkout.configure(suites={"s": {**place, "setup": setup, "run": run, "matrix": {"n": [1, 2]}}})

    def ran(*words):
        checkout.run("-j", 1, *words).exits(0)
        return steps.take()

    def output():
        return checkout.cells()["s/2"]["output"].replace("\n", ",")

    assert ran() == ["build", "install", "system"]
    assert output() == "requirements.txt,jax 1,one,one,built.sh example.sh old.sh,"
    (checkout.root / "requirements.txt").touch()
    assert ran() == []
    checkout.write({"example.sh": "echo two"})
    (checkout.root / "old.sh").unlink()
    assert ran() == ["build"]
    assert output() == "requirements.txt,jax 1,two,two,built.sh example.sh,"
    checkout.write({"requirements.txt": "jax 2\n"})
    assert ran() == ["build", "install"]
    assert "jax 2" in output()
    assert ran("--fresh") == ["build", "install", "system"]


def test_a_step_sees_earlier_layers_and_the_variables_that_it_names(checkout, place, steps):
    shared = steps.step("shared", 'env | grep -E "^(EARLY|LATE|OWN|MATRIX_)" | sort > ~/saw')
    named = steps.step("$MATRIX_JAX", 'echo "$EARLY $LATE $OWN" >> ~/saw')
    runtime = {**place, "setup": {"run": shared, "env": {"OWN": "o"}}, "env": {"EARLY": "e"}}
    suite = {
        "runtime": "r",
        "env": {"LATE": "l"},
        "setup": named,
        "run": "cat ~/saw",
        "matrix": {"jax": ["old", "new"], "n": [1, 2]},
    }
    checkout.configure(runtimes={"r": runtime}, suites={"s": suite}).run("-j", 1).exits(0)

    assert steps.take() == ["new", "old", "shared"]
    assert {cell["output"] for cell in checkout.cells().values()} == {"EARLY=e\nOWN=o\ne l \n"}


def test_a_failed_step_runs_once_and_is_reported_once(checkout, place, steps):
    broken = steps.step("broken", "echo no matching distribution; false | cat")
    suites = {
        "a": {"setup": broken, "matrix": {"n": [1, 2]}, "retries": 1},
        "b": {"setup": [broken, steps.step("after")]},
        "slow": {"setup": "echo resolving; sleep 600", "setup_timeout": "1s"},
        "sound": {"setup": "sleep 6", "timeout": "5s"},
    }
    checkout.configure(defaults={**place, "run": "true"}, suites=suites)
    done = checkout.run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        **dict.fromkeys(("a/1", "a/2", "b"), ("failed", "setup")),
        "slow": ("timeout", "setup"),
        "sound": ("passed", None),
    }
    assert steps.take() == ["broken"]
    assert cells["b"]["output"].startswith("no matching distribution\nmatrixkit: ")
    assert done.text.count("why:") == 2
    assert "raise setup_timeout" in done.text
    checkout.run("b").exits(1)
    assert steps.take() == ["broken"]


def test_two_runs_build_one_snapshot_once(checkout, place, steps):
    waiting = 'until test -e "$HF_HUB_CACHE/go"; do sleep 0.05; done'
    suites = {
        "s": {**place, "setup": steps.step("slow", waiting), "run": "true"},
        "begun": {**place, "run": 'touch "$HF_HUB_CACHE/begun"'},
    }
    first = checkout.configure(suites=suites).start("matrixkit", "run", "s")
    wait_for((steps.folder / "steps").exists)
    second = checkout.start("matrixkit", "run")
    wait_for((steps.folder / "begun").exists)
    (steps.folder / "go").touch()

    finished(first).exits(0)
    finished(second).exits(0)
    assert steps.take() == ["slow"]

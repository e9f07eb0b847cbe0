"""A set-up step gets the cell's value of a variable that it uses, or the cell gets a warning."""

import pytest
from support.planning import as_repro, planned

from matrixkit.model.variables import variables_used

AXIS = {"torch": {"old": {}, "new": {"env": {"TORCH": "2"}}}}


def test_each_value_of_a_used_variable_has_its_own_snapshot(checkout, place):
    count = 'echo >> "$HF_HUB_CACHE/steps"'
    setup = f'{count}; echo "$TORCH ${{LATE-none}} $HANDED" > ~/installed # {checkout.root}'
    suite = {
        "runtime": "r",
        "run": "cat ~/installed",
        "pass_env": "HAND*",
        "matrix": {**AXIS, "seed": [1, 2]},
        "env": {"SEED": "${matrix.seed}", "installed": "${matrix.seed}"},
    }
    checkout.configure(
        defaults={"env": {"TORCH": "1"}},
        runtimes={"r": {**place, "setup": setup}},
        suites={"s": suite},
    )
    checkout.env["HANDED"] = "over"
    checkout.run("-j", 1).exits(0)

    cells = checkout.cells()
    assert {name: cell["output"] for name, cell in cells.items()} == {
        **dict.fromkeys(("s/old/1", "s/old/2"), "1 none over\n"),
        **dict.fromkeys(("s/new/1", "s/new/2"), "2 none over\n"),
    }
    assert [cell["warnings"] for cell in cells.values()] == [[]] * 4
    assert (checkout.root.parent / "machine/hf/hub/steps").read_text() == "\n\n"
    checkout.run("s/new/1", "--set", "env.TORCH=3", "--set", "env.LATE=yes").exits(0)
    assert checkout.cells()["s/new/1"]["output"] == "3 yes over\n"


def test_what_a_step_gets_from_later_layers(checkout):
    project = planned(
        checkout,
        """
        defaults:
          host: true
          env: {A: 1, B: 1, GONE: 1}
          pass_env: DROPPED
          setup:
            - echo $A $GONE $DROPPED $HOME
            - {run: echo $A $B, env: {A: own, B: }}
        suites:
          s: {run: "true", env: {A: 2, B: 2, GONE: }, pass_env: []}
        overrides:
          s: {env: {A: 3}, pass_env: H*}
        """,
    )
    cell = project.cells["s"]
    follows, keeps = cell.settings.setup
    assert (follows.env, follows.pass_env) == ({"A": "3", "B": "1"}, ())
    assert keeps.env == {"A": "own", "GONE": "1"}

    # As `repro --set` does it.
    follows, keeps = as_repro(project, "s", "env.A=4").settings.setup
    assert (follows.env["A"], keeps.env["A"]) == ("4", "own")


@pytest.mark.parametrize(
    "text",
    [
        *("a==$X", "${X}", "${X:-1}", "${X%.*}", "${#X}", "$((X + 1))", "$(printenv X)"),
        *("$env:X", "${env:X}", "$Env:X", "[Environment]::GetEnvironmentVariable('X')"),
        *("os.environ['X']", 'os.environ.get(\\"X\\")', "os.getenv('X')", "[[ -v X ]]"),
    ],
)
def test_ways_to_use_a_variable(text):
    assert "X" in variables_used((text,))


@pytest.mark.parametrize("text", ["echo X", "X=1 make", "$X_Y", "$AX", "./X/install"])
def test_words_that_use_no_variable(text):
    assert "X" not in variables_used((text,))


def test_a_step_that_may_have_read_another_value_gets_a_warning(checkout):
    checkout.write(
        {
            "ci/install.sh": 'bash "$(dirname "$0")/inner.sh"',
            "ci/inner.sh": 'echo "${LATE-} ${MATRIX_N-}"',
        }
    )
    cases = {
        "changed": ("true", {"env": {"TORCH": "2"}}),
        "removed": ("true", {"env": {}}),
        "script": ("bash ci/install.sh", {"env": {"LATE": "1"}}),
        "passed": ("bash ci/install.sh", {"pass_env": "LATE"}),
        "axis": ("cd ci && bash install.sh", {"matrix": {"n": [1]}}),
        "tool": ("command -v pip", {"env": {"PIP_INDEX_URL": "https://u:hunter2@example.invalid"}}),
        "unread": ("bash ci/install.sh", {"env": {"SEED": "1", "PIP_PRE": "1"}}),
        "own": ({"run": "true", "env": {"TORCH": "1"}}, {"env": {"TORCH": "2"}}),
        "other-step": (["true", "echo $TORCH"], {"env": {"TORCH": "2"}}),
    }
    checkout.configure(
        defaults={"env": {"TORCH": "1"}, "run": "true"},
        runtimes={name: {"host": True, "setup": setup} for name, (setup, _) in cases.items()},
        suites={name: {"runtime": name, **suite} for name, (_, suite) in cases.items()},
    )
    done = checkout.run(env={"LATE": "1"}).exits(0)

    said = {
        name: [warning.partition("' ran ")[2].partition(";")[0] for warning in cell["warnings"]]
        for name, cell in checkout.cells().items()
    }
    assert said == {
        "changed": ["with an earlier layer's TORCH, not the cell's"],
        "removed": ["with TORCH, which the cell does not have"],
        "script": ["without the cell's LATE, and ci/inner.sh names it"],
        "passed": ["without the cell's LATE, and ci/inner.sh names it"],
        "axis/1": ["without the cell's MATRIX_N, and ci/inner.sh names it"],
        "tool": ["without the cell's PIP_INDEX_URL, and pip may read it"],
        "unread": [],
        "own": [],
        "other-step": [],
    }
    assert "write $TORCH in the step" in done.text
    assert "hunter2" not in done.text

"""What Nox queues. Nothing runs here, and no daemon answers."""

import json

import pytest

CONFIG = """
defaults: {run: echo, image: "example.invalid/absent"}
suites:
  py: {matrix: {v: {3.1: , 3.10: {tags: new}}}}
  odd: {matrix: {v: ["a b", "[x]", "it's", '"q"', "(p", "1,2", "{python}"]}}
  grpo: {matrix: {ways: [2-way, 3-way]}}
  billed: {manual: true, tags: [cloud]}
"""
NOXFILE = """
    import nox, matrixkit

    @nox.session(python="3.9", tags=["new"])
    def lint(session): ...

    matrixkit.register_sessions()

    @nox.session(default=False, requires=["examples(py/*)", "lint"])
    def release(session): ...

    @nox.session(default=False, requires=["examples"])
    def everything(session): ...
"""
PY = ["py/3.1", "py/3.10"]
ODD = ["odd/a b", "odd/[x]", "odd/it's", 'odd/"q"', "odd/(p", "odd/1,2", "odd/{python}"]
AUTOMATIC = [*PY, *ODD, "grpo/2-way", "grpo/3-way"]


@pytest.fixture
def project(checkout, nox_release):
    checkout.env["DOCKER_HOST"] = f"unix://{checkout.root}/no.sock"
    return checkout.write({"noxfile.py": NOXFILE}).configure(CONFIG)


def queued(project, *words, **options):
    sessions = json.loads(project.nox("-l", "--json", *words, **options).exits(0).out)
    return [each["call_spec"].get("cell", each["name"]) for each in sessions]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ["lint"]),
        (["-s", "examples"], AUTOMATIC),
        (["-s", "examples(py/3.10)", "examples(billed)"], ["py/3.10", "billed"]),
        (["-s", *(f"examples({each})" for each in ODD)], ODD),
        (["-s", "examples(*/3*)", "examples(py)", "lint"], ["lint", *PY, "grpo/3-way"]),
        (["-t", "new", "cloud"], ["lint", "py/3.10", "billed"]),
        (["-s", "examples(py/*)", "-t", "new", "cloud"], ["py/3.10"]),
        (["-k", "3-way or py/3.10 or 0.5b or billed"], ["py/3.10", "grpo/3-way"]),
        (["-k", "lint | grpo"], ["lint", "grpo/2-way", "grpo/3-way"]),
        (["-s", "lint", "examples(py)", "--python", "3.9"], ["lint", *PY]),
        (["-s", "examples(py)", "--force-python", "3.12", "3.13"], PY),
        (["-s", "release"], ["lint", *PY, "release"]),
        (["-s", "everything"], [*AUTOMATIC, "everything"]),
        (["-s", "examples", "--", "--tag", "cloud"], ["billed"]),
    ],
    ids=lambda value: " ".join(value)[:40],
)
def test_selection(project, words, expected):
    assert queued(project, *words) == expected


def test_noxsession_may_hold_an_id_with_a_comma(project):
    env = {"NOXSESSION": "examples(odd/1,2),lint,examples(py/*)"}
    assert queued(project, env=env) == ["lint", *PY, "odd/1,2"]


def test_the_noxfile_may_choose_cells_by_default(project):
    project.write({"noxfile.py": NOXFILE + '\n    nox.options.sessions = ["examples(py/*)"]'})
    listing = project.nox("-l").exits(0).out.splitlines()
    assert [line for line in listing if line.startswith("*")] == [
        "* examples(py/3.1)",
        "* examples(py/3.10) [new]",
    ]
    assert "- examples(billed) [cloud]" in listing
    assert not (project.root / ".matrixkit").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-s", "examples(py)", "examples(grpo/3-wya)"], "the nearest id is grpo/3-way"),
        (["-s", "py/*"], "write -s 'examples(py/*)'"),
        (["-s", "examples(bill*)"], "every selected cell is manual"),
        (["-s", "examples", "--", "--nope"], "unrecognized arguments: --nope"),
        (["-k", "a/b and"], "is not an expression"),
    ],
)
def test_bad_usage_is_status_2(project, words, message):
    assert message in project.nox(*words).exits(2).err


def test_a_session_named_examples_cannot_hide_the_cells(project):
    project.write({"noxfile.py": NOXFILE + "\n    @nox.session\n    def examples(session): ..."})
    assert "another session named examples" in project.nox("-s", "examples").exits(2).err


def test_cells_do_not_pass_unrun_when_something_replaces_a_hook(project):
    change = "nox.manifest.Manifest.add_dependencies = lambda _: None"
    project.write({"noxfile.py": f"{NOXFILE}\n    import nox.manifest; {change}"})
    assert "without matrixkit having seen" in project.nox("-s", "examples(py)").exits(2).err


def test_filters_that_leave_nothing_are_an_error(project):
    for words in (["-k", "no/such"], ["-s", "examples(grpo)", "-t", "new"]):
        assert "No sessions" in project.nox(*words).exits(3).err


def test_install_only_runs_no_cell(project):
    assert "runs no cell" in project.nox("-s", "examples(py)", "--install-only").exits(0).err
    assert not (project.root / ".matrixkit").exists()

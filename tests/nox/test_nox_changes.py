"""No change inside Nox may stop cells from running, or break the noxfile's other sessions."""

import json
import re

import pytest
from support import nox_releases

NOTICE = "are not those that matrixkit knows"
NOXFILE = """
    import os, pathlib, nox, matrixkit

    matrixkit.register_sessions()

    def note(session):
        with open(os.environ["TRAIL"], "a") as trail:
            print(session.name, file=trail)

    for name in ("lint", "docs"):
        nox.session(name=name, python=False, tags=["quick"])(note)
    nox.session(name="release", python=False, default=False, requires=["examples(ok/*)"])(note)

    @nox.session(python=False, default=False)
    def more(session):
        session.notify("examples(py/*)")

    @nox.session(python=False, default=False)
    def computed(session):
        session.notify("examples" + "(o*)")
"""
CONFIG = """
defaults: {host: true, pass_env: TRAIL, run: echo "$MATRIXKIT_CELL" >> "$TRAIL"}
max_parallel: 1
suites:
  ok: {matrix: {v: {a: {tags: quick}, "b,c": }}}
  py: {matrix: {v: [3.1, 3.10]}}
  red: {run: exit 7}
  later: {skip: not yet}
  billed: {manual: true}
"""
OK = ["ok/a", "ok/b,c"]
RENAMES = {
    "an attribute": (r"\b_queue\b", "_pending"),
    "a wrapped method": (r"\bfilter_by_name\b", "keep_named"),
    "a class": (r"\bSessionRunner\b", "Job"),
    "a module": (r"\b_decorators\b", "_functions"),
    "an option": (r"\bextra_pythons\b", "added_pythons"),
    "a method that stays, unused": (
        r"manifest\.filter_by_name\(",
        "getattr(m := type(manifest).filter_by_name, '__wrapped__', m)(manifest, ",
    ),
}


@pytest.fixture
def project(checkout, tmp_path):
    checkout.env["TRAIL"] = str(tmp_path / "trail")
    (tmp_path / "trail").touch()
    return checkout.write({"noxfile.py": NOXFILE}).configure(CONFIG)


@pytest.fixture
def unfit(project, tmp_path):
    """The project, with a Nox that the hooks do not fit."""
    folder = nox_releases.rewritten(*RENAMES["an attribute"], tmp_path / "other")
    project.env["PYTHONPATH"] = str(folder)
    return project


def trail(project):
    return (project.root.parent / "trail").read_text().splitlines()


def check_the_main_job(project):
    done = project.nox("-s", "lint", "examples(ok/*)", "docs", "examples(red)").exits(1)
    assert trail(project) == ["lint", *OK, "docs"]
    assert done.out.count("FAILED  3 cells: 2 passed, 1 failed") == 1
    assert project.statuses() == {**dict.fromkeys(OK, "passed"), "red": "failed"}
    assert "Traceback" not in done.err
    return done


@pytest.mark.parametrize("what", RENAMES)
def test_cells_run_when_nox_renames(project, tmp_path, what):
    project.env["PYTHONPATH"] = str(nox_releases.rewritten(*RENAMES[what], tmp_path / "other"))
    assert check_the_main_job(project).err.count(NOTICE) == 1


def test_cells_run_on_the_newest_nox(project, tmp_path):
    project.env["PYTHONPATH"] = str(nox_releases.fetched("nox", tmp_path / "newest"))
    check_the_main_job(project)


def test_the_hooks_fit_the_tested_releases(project, nox_release):
    assert NOTICE not in check_the_main_job(project).err


def test_the_hooks_outlive_a_new_parameter(project, tmp_path):
    added = (r"(def execute\(self|session\.execute\()\)", r"\1NEW)")
    folder = nox_releases.rewritten(*added, tmp_path / "other")
    for path in (folder / "nox").glob("*.py"):
        text = path.read_text().replace("selfNEW", "self, *, attempt")
        path.write_text(text.replace("(NEW)", "(attempt=1)"))
    project.env["PYTHONPATH"] = str(folder)
    assert NOTICE not in check_the_main_job(project).err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ["lint", "docs"]),
        (["-s", "examples(py/3.10)"], ["py/3.10"]),
        (["-s", "examples(billed)"], ["billed"]),
        (["--session=examples(ok)", "-j", "2", "--allow-parallel"], OK),
        (["-s", "examples", "--", "--tag", "quick"], ["ok/a"]),
        (["-t", "quick"], ["ok/a", "lint", "docs"]),
        (["-k", "py or lint"], ["py/3.1", "py/3.10", "lint"]),
        (["-s", "examples(ok)", "--python", "3.9"], OK),
        (["-s", "examples(ok)", "--install-only"], []),
        (["-s", "release"], [*OK, "release"]),
        (["-s", "examples(ok/a)", "more"], ["ok/a", "py/3.1", "py/3.10"]),
    ],
    ids=lambda value: " ".join(value)[:40],
)
def test_choosing_cells_without_the_hooks(unfit, words, expected):
    assert unfit.nox(*words).exits(0).err.count(NOTICE) == 1
    assert sorted(trail(unfit)) == sorted(expected)


def test_noxsession_and_the_noxfiles_choice_without_the_hooks(unfit):
    unfit.nox(env={"NOXSESSION": "examples(ok/b*),lint"}).exits(0)
    unfit.write({"noxfile.py": NOXFILE + '\n    nox.options.sessions = ["examples(py/*)"]'})
    unfit.nox().exits(0)
    assert trail(unfit) == ["ok/b,c", "lint", "py/3.1", "py/3.10"]


def test_every_cell_is_listed_without_the_hooks(unfit):
    listed = re.findall(r"examples\((.*)\)", unfit.nox("-l").exits(0).out)
    assert {*OK, "py/3.1", "py/3.10", "red", "later", "billed"} <= set(listed)
    assert json.loads(unfit.nox("-l", "--json").exits(0).out)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-s", "lint", "examples(ok/x*)"], 2, "no cell matches"),
        (["-s", "examples(later)"], 1, "NO VERDICT"),
        (["-k", "ok/a"], 2, "choose the cells with -s"),
        (["-s", "computed"], 1, "Session examples(o*) not found"),
        (["-x", "-s", "examples(red)", "lint", "examples(ok)"], 1, "2 cancelled"),
    ],
)
def test_nothing_is_green_on_fewer_cells_without_the_hooks(unfit, words, status, message):
    assert message in unfit.nox(*words).exits(status).text
    assert trail(unfit) == []


@pytest.mark.parametrize("fits", ["project", "unfit"])
def test_a_session_runs_what_its_cell_needs(request, fits):
    project = request.getfixturevalue(fits)
    project.configure(CONFIG, overrides={"ok/a": {"needs": "billed"}, "py/*": {"needs": "red"}})

    done = project.nox("-s", "examples(ok/a)", "lint", "examples(py/*)", "examples(red)").exits(1)

    assert trail(project) == ["billed", "ok/a", "lint"]
    assert project.statuses()["py/3.10"] == "cancelled"
    assert (NOTICE in done.err) == (fits == "unfit")


@pytest.mark.parametrize("fits", ["project", "unfit"])
def test_a_needed_cell_is_not_new_to_a_later_session(request, fits):
    project = request.getfixturevalue(fits)
    noxfile = f"""{NOXFILE}
    @nox.session(python=False, default=False)
    def tell(session):
        session.notify("after")

    nox.session(name="after", python=False, default=False, requires=["examples(billed)"])(note)
    """
    project.write({"noxfile.py": noxfile})
    project.configure(CONFIG, overrides={"ok/a": {"needs": "billed"}})

    project.nox("-s", "examples(py/3.1)", "tell", "examples(ok/a)").exits(0)

    assert trail(project) == ["py/3.1", "billed", "ok/a", "after"]

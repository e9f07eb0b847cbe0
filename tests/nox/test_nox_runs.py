import json
import os
import re
import signal
import subprocess

import pytest
from support.checkout import finished, wait_for

NOXFILE = """
    import os, pathlib, nox, matrixkit

    matrixkit.register_sessions()

    def note(session):
        with open(os.environ["TRAIL"], "a") as trail:
            print(session.name, file=trail)

    for name in ("before", "between", "after"):
        nox.session(name=name, python=False)(note)
    nox.session(name="release", python=False, requires=["examples(ok/*)"])(note)

    @nox.session(python=False)
    def generate(session):
        pathlib.Path("generated.txt").touch()

    @nox.session(python=False)
    def broken(session):
        session.error("broken")

    @nox.session(python=False)
    def more(session):
        session.notify("examples(ok/*)")

    @nox.session(python=False)
    def shortcut(session):
        session.notify("release")
"""
CONFIG = """
defaults: {host: true, pass_env: TRAIL, run: echo "$MATRIXKIT_CELL" >> "$TRAIL"}
suites:
  ok: {matrix: {v: [a, b]}}
  red: {run: exit 7, matrix: {v: ["it's [1] $x!"]}}
  later: {skip: not yet}
  reads: {run: test -f generated.txt}
  waits: {run: echo waiting >> "$TRAIL"; sleep 600}
"""
RED = "red/it's [1] $x!"


@pytest.fixture
def project(checkout, tmp_path, nox_release):
    checkout.env["TRAIL"] = str(tmp_path / "trail")
    (tmp_path / "trail").touch()
    return checkout.write({"noxfile.py": NOXFILE}).configure(CONFIG)


def trail(project):
    return (project.root.parent / "trail").read_text().splitlines()


def nox(project, *words, status):
    """Checks that there was one run, and that its summary came after all that Nox said."""
    process = project.start("nox", *words, stderr=subprocess.STDOUT)
    text = process.communicate(timeout=240)[0].decode()
    assert process.returncode == status, text
    assert "Traceback" not in text
    assert len(list((project.root / ".matrixkit/runs").glob("*/"))) == 1
    [totals] = re.findall(r"^[A-Z ]+  \d+ cells?\b", text, re.MULTILINE)
    assert "nox > " not in text[text.index(totals) :]
    return text


def test_own_sessions_keep_their_places_in_one_run(project):
    sessions = ["before", "generate", "examples(ok/b)", "between", "examples(ok/a)"]
    sessions += ["examples(reads)", "examples(red)", "examples(later)", "after"]

    nox(project, "-j", "2", "--no-venv", "--report", "nox.json", "-s", *sessions, status=1)

    assert trail(project) == ["before", "ok/b", "between", "ok/a", "after"]
    report = json.loads((project.root / "nox.json").read_text())["sessions"]
    assert {each["args"]["cell"]: each["result"] for each in report if each["args"]} == {
        **dict.fromkeys(["ok/b", "ok/a", "reads"], "success"),
        RED: "failed",
        "later": "skipped",
    }


def test_the_rerun_line_works_when_pasted_in_another_folder(project):
    elsewhere = project.root.parent
    words = ["-f", "project/noxfile.py", "-s", "examples(red)", "examples(ok/a)"]
    done = project.nox(*words, "--", "--set", "env.A=b c", "--output", "out", cwd=elsewhere)
    assert project.statuses(elsewhere / "out") == {RED: "failed", "ok/a": "passed"}
    [line] = re.findall(r"\S*nox -f .*", done.exits(1).out)

    pasted = subprocess.run(line, shell=True, cwd=elsewhere, env=project.env, capture_output=True)

    assert pasted.returncode == 1, pasted.stderr
    assert project.statuses() == {RED: "failed"}


@pytest.mark.parametrize("words", [["-x", "-j", "1"], ["--", "-x", "-j", "1"]])
def test_stopping_at_the_first_red_cell(project, words):
    nox(project, "-s", "examples(red)", "between", "release", *words, status=1)
    assert project.statuses() == {RED: "failed", "ok/a": "cancelled", "ok/b": "cancelled"}
    assert trail(project) == ([] if words[0] == "-x" else ["between"])


def test_an_own_session_that_stops_nox_still_leaves_a_summary(project):
    nox(project, "-x", "-s", "examples(ok/a)", "broken", "examples(ok/b)", status=1)
    assert project.statuses() == {"ok/a": "passed", "ok/b": "cancelled"}


def test_a_run_of_skipped_cells_is_not_green(project):
    assert "NO VERDICT" in nox(project, "-s", "examples(later)", "after", status=1)


def test_required_cells_run_first_and_may_be_sharded(project):
    nox(project, "-s", "release", "--", "--shard", "1/2", status=0)
    assert trail(project) in (["ok/a", "release"], ["ok/b", "release"])


def test_a_session_does_not_run_without_the_cells_that_it_requires(project, nox_release):
    done = project.nox("-s", "shortcut", "--", "-j", "1")
    # From 2026.12.24, Nox queues what a notified session requires.
    if nox_release == "oldest":
        assert "Prerequisite session examples(ok/a)" in done.exits(1).err
        assert trail(project) == []
    else:
        assert trail(project) == ["ok/a", "ok/b", "release"]


def test_notified_cells_join_the_run(project):
    nox(project, "-s", "more", "examples(later)", status=0)
    assert project.statuses() == {"later": "skipped", "ok/a": "passed", "ok/b": "passed"}


def test_notifying_new_cells_after_the_run_began_is_refused(project):
    assert "cannot notify" in nox(project, "-s", "examples(ok/a)", "more", status=2)


@pytest.mark.parametrize("words", [["--changed", "HEAD"], ["--shard", "2/2"]])
def test_a_selection_that_is_rightly_empty_is_green_and_says_so(project, words):
    project.commit()
    done = project.nox("-s", "examples(ok/a)", "after", "--", *words).exits(0)
    assert re.search("no change affects|has no cell", done.out)
    assert trail(project) == ["after"]


def test_failed_reruns_only_what_failed(project):
    project.nox("-s", "examples(ok/a)", "examples(reads)").exits(1)
    project.nox("-s", "generate", "examples", "--", "--failed").exits(0)
    assert project.statuses() == {"reads": "passed"}
    project.nox("-s", "examples", "--", "--failed").exits(0)
    assert trail(project) == ["ok/a"]


def test_ctrl_c_gives_130_and_the_summary(project):
    process = project.start("nox", "-s", "examples(waits)", "after")
    wait_for(lambda: trail(project))
    os.killpg(process.pid, signal.SIGINT)

    assert "1 cancelled" in finished(process).exits(130).out
    assert trail(project) == ["waiting"]


def test_x_reports_every_cell_that_was_queued_beside_the_red_one(project):
    sessions = (f"examples({RED})".replace("[", "[[]"), "examples(ok/a)", "after")
    project.nox("-s", *sessions, "-x", "--report", "r.json").exits(1)
    assert len(json.loads((project.root / "r.json").read_text())["sessions"]) == 2
    assert "after" not in trail(project)


def test_x_before_the_first_cell_still_leaves_a_record(project):
    project.nox("-x", "-s", "broken", "examples(ok/a)").exits(1)
    assert project.statuses() == {"ok/a": "cancelled"}


@pytest.mark.parametrize(
    ("words", "added", "could_not_start"),
    [
        (["-s", "examples(nothing)"], "", True),
        (["-s", "examples(ok/a)", "--", "--nope"], "", True),
        (["-s", "examples(needy)"], "  needy: {secrets: UNSET_SECRET}", True),
        (["-t", "any"], "  bad: {retries: often}", True),
        (["-s", "before"], "", False),
        (["-l", "-s", "examples(nothing)"], "", False),
    ],
)
def test_report_knows_of_a_run_that_could_not_start(project, words, added, could_not_start):
    project.nox("-s", "examples(ok/a)").exits(0)
    project.configure(CONFIG + added).nox(*words)

    done = project.configure(CONFIG).matrixkit("report", env={"CI": "true"})
    assert ("could not start" in done.exits(3 if could_not_start else 0).text) == could_not_start

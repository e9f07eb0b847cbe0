"""The first release's own code, taken from git, beside this code on one machine."""

import compileall
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import images, needs, quick
from support.checkout import wait_for
from support.gated_cells import BackgroundRun, GatedCells, on_rpus

COMMIT = "9f2cfc6"
HOST = {"host": True}
SIZES = {"one": 1, "uno": 1, "two": 2, "dos": 2, "due": 2, "four": 4}
MIXED = {name: on_rpus(count) for name, count in SIZES.items()}


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    quick.starts_run()
    command = [needs.program("git"), "archive", COMMIT, "matrixkit"]
    archive = subprocess.run(command, cwd=images.REPOSITORY, capture_output=True)
    if archive.returncode:
        # Not `needs.lacking`, which fails in CI, where the clone may be shallow.
        pytest.skip(f"this clone lacks the commit {COMMIT}; to add it: git fetch --unshallow")
    folder = tmp_path_factory.mktemp("first-release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)
    return folder


@pytest.fixture
def old(new_checkout, old_source):
    """A checkout whose commands are those of the first release."""
    checkout = new_checkout("old")
    checkout.env["PYTHONPATH"] = str(old_source)
    command = [sys.executable, "-c", "import matrixkit; print(matrixkit.__file__)"]
    imported = subprocess.check_output(command, cwd=checkout.root, env=checkout.env, text=True)
    assert imported.startswith(str(old_source))
    return checkout


@pytest.fixture(params=["old first", "new first"])
def pair(request, old, checkout):
    return (old, checkout) if request.param == "old first" else (checkout, old)


@pytest.fixture
def gates(tmp_path):
    return GatedCells(tmp_path)


def test_the_two_releases_queue_for_one_pool_and_never_share_a_device(pair, gates, place):
    """A gated cell fails if another holds one of its devices."""
    first = BackgroundRun(gates.configure(pair[0], place, MIXED, "a-"))
    gates.end("a-four")
    gates.wait_until_running("a-two", "a-dos")
    second = BackgroundRun(gates.configure(pair[1], place, MIXED, "b-"))
    second.wait_for_text("  for dos (")

    gates.end("a-two", "a-dos")
    # Two devices are idle, but b-four has waited for longer than a-one.
    gates.wait_until_running("a-due")
    gates.end("a-due")
    gates.wait_until_running("b-four")
    gates.end("b-four")
    wait_for(lambda: gates.running >= {"a-one", "b-two"}, "both runs to share the machine")
    gates.end_all()

    first.exits(0)
    second.exits(0)
    for checkout in pair:
        assert {name: len(cell["device_ids"]) for name, cell in checkout.cells().items()} == SIZES


def test_an_exclusive_name_holds_between_the_releases(pair, gates):
    suites = {"cell": {"exclusive": "db"}}
    holder = BackgroundRun(gates.configure(pair[0], HOST, suites, "a-"))
    gates.wait_until_running("a-cell")
    waiter = BackgroundRun(gates.configure(pair[1], HOST, suites, "b-"))
    waiter.wait_for_text("  for cell (")
    assert gates.running == {"a-cell"}

    gates.end_all()

    holder.exits(0)
    waiter.exits(0)


def test_a_killed_runs_device_passes_to_the_other_release_only_once_its_work_is_gone(pair, gates):
    beat = 'while :; do echo >> "$GATES/beats"; touch "$GATES/on-holder"; sleep 0.05; done'
    listen = 'rm "$GATES/beats"; sleep 0.5; test ! -e "$GATES/beats"'
    holder = on_rpus(1, run=f'trap "" TERM; {beat}')
    killed = BackgroundRun(gates.configure(pair[0], HOST, {"holder": holder}, size=1))
    gates.wait_until_running("holder")
    waiter = BackgroundRun(gates.configure(pair[1], HOST, {"next": on_rpus(1, run=listen)}, size=1))
    waiter.wait_for_text("  for holder (")

    killed.process.send_signal(signal.SIGKILL)

    waiter.exits(0)


def test_a_project_that_the_first_release_set_up_and_ran_works_unchanged(old):
    old.write({"examples/good/test_ci.sh": "test -s ../../loss", "loss": "loss 1"})
    old.write({"examples/bad/test_ci.sh": "grep 'loss 1' ../../loss"}).commit()
    old.matrixkit("init").exits(0)
    old.commit()
    old.run().exits(0)
    old.write({"loss": "loss 4"}).run().exits(1)
    questions = [
        ("list", "--json"),
        ("report", "--format=json"),
        ("why", "examples/bad", "--json"),
    ]
    old_answers = [json.loads(old.matrixkit(*words).out) for words in questions]

    upgraded = old
    del upgraded.env["PYTHONPATH"]

    for words, old_answer in zip(questions, old_answers, strict=True):
        assert_includes(json.loads(upgraded.matrixkit(*words).out), old_answer)
    assert upgraded.ids("--failed") == ["examples/bad"]
    upgraded.write({"loss": "loss 1"})
    assert "it ended as recorded" in upgraded.matrixkit("repro", "examples/bad").exits(1).text
    upgraded.run().exits(0)
    fixed = upgraded.cells()["examples/bad"]
    assert fixed["trend"] == "fixed"
    assert [run["status"] for run in fixed["history"]["runs"]] == ["passed", "failed"]


def assert_includes(new, old):
    """Fields may have been added since."""
    if isinstance(old, dict):
        for key, part in old.items():
            assert_includes(new[key], part)
    elif isinstance(old, list):
        for parts in zip(new, old, strict=True):
            assert_includes(*parts)
    else:
        assert new == old


def test_the_first_release_s_snapshots_are_built_again_and_can_be_cleaned(old, place):
    step = f'echo ran >> "$HF_HUB_CACHE/steps" # {old.root}'
    old.configure(suites={"s": {**place, "setup": step, "run": "true"}}).run().exits(0)
    del old.env["PYTHONPATH"]

    for _ in range(2):
        old.run().exits(0)

    assert Path(old.env["HF_HOME"], "hub/steps").read_text() == "ran\nran\n"
    assert old.matrixkit("clean", "--all").exits(0).text.count("snapshot ") == 2
    assert not list(old.root.glob(".matrixkit/host/*/*/snapshots"))

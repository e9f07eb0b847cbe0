"""`keep`, `matrixkit clean` and `--output`: what goes, and what is spared."""

import re
import shutil

import pytest
from support.checkout import finished, wait_for
from support.leftovers import ProcessMarker, containers_of

from matrixkit.backends.checks.engine import leftovers
from matrixkit.executors.docker import snapshots
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.executors.protocol import Stored, surplus_snapshots
from matrixkit.plan.project import load_project
from matrixkit.run.clean import clean


def kept_runs(checkout):
    return sorted(path.name for path in (checkout.root / ".matrixkit/runs").iterdir())


def test_keep_spares_a_last_pass_with_its_snapshot(checkout, place):
    suite = {"setup": "echo built", "run": "bash test.sh", **place}
    checkout.configure(keep={"runs": 1, "snapshots": 1}, suites={"cell": suite})

    def run(script, status):
        done = checkout.write({"test.sh": script}).run().exits(status)
        return kept_runs(checkout)[-1], "set-up" in done.err

    passed, _ = run("true", 0)
    run("exit 1", 1)
    latest, _ = run("exit 2", 1)

    assert kept_runs(checkout) == [passed, latest]
    assert "snapshot" not in checkout.matrixkit("clean").exits(0).out
    assert not run("true", 0)[1], "the snapshot of the last pass was removed"
    assert run("exit 1", 1)[1], "a snapshot beyond keep was not removed"


def test_a_run_spares_the_last_pass_of_one_that_ended_beside_it(checkout, tmp_path):
    wait = f"touch {tmp_path}/begun; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    suites = {"slow": {"run": wait}, "quick": {"run": "true"}}
    checkout.configure(keep={"runs": 1}, defaults={"host": True}, suites=suites)
    slow = checkout.start("matrixkit", "run", "slow")
    wait_for((tmp_path / "begun").exists)
    checkout.run("quick").exits(0)

    (tmp_path / "go").touch()
    finished(slow).exits(0)

    assert len(kept_runs(checkout)) == 2


def test_clean_all_spares_only_what_is_live(checkout, place, request):
    mark = ProcessMarker()
    suites = {
        "done": {"run": "true", "setup": "echo a"},
        "live": {"run": "sleep 600", "setup": "echo b"},
    }
    checkout.configure(defaults={**place, "env": mark.env}, suites=suites)
    checkout.run("done").exits(0)
    process = checkout.start("matrixkit", "run", "live")
    wait_for(lambda: "sleep 600" in mark.processes(), "the cell")
    done, live = kept_runs(checkout)

    def cleaned(*words):
        lines = checkout.matrixkit("clean", "--all", *words).exits(0).out.splitlines()
        # What other tests' dead runs left on the same engine is not this one's concern.
        return [
            line
            for line in lines
            if re.search(r" (run|snapshot) \S+$", line) and "container" not in line
        ]

    named = cleaned("--dry-run")
    assert kept_runs(checkout) == [done, live]
    assert f"would remove run {done}" in named
    assert sum("snapshot" in line for line in named) == 1
    assert cleaned() == [line.replace("would remove", "removed") for line in named]

    assert kept_runs(checkout) == [live]
    assert "sleep 600" in mark.processes()
    if "image" in place:
        assert containers_of(request.getfixturevalue("engine"), live)
    process.terminate()
    finished(process).exits(130)
    assert any("snapshot" in line for line in cleaned())
    assert kept_runs(checkout) == []


def test_a_deleted_checkouts_snapshot_stays_while_a_run_uses_it(checkout, image, monkeypatch):
    mark = ProcessMarker()
    suite = {"image": image, "env": mark.env, "setup": f"echo {checkout.root}", "run": "sleep 600"}
    process = checkout.configure(suites={"s": suite}).start("matrixkit", "run")
    wait_for(lambda: "sleep 600" in mark.processes(), "the cell")
    # If it really were deleted, other tests' `clean` would take the snapshot.
    monkeypatch.setattr(snapshots, "is_abandoned", lambda label: str(checkout.root) in label)
    monkeypatch.setenv("MATRIXKIT_LOCK_DIR", checkout.env["MATRIXKIT_LOCK_DIR"])

    def abandoned(named):
        return {each for each in named if re.fullmatch("snapshot .* no longer exists", each)}

    def would_go():
        project = load_project(checkout.root / "matrixkit.yaml")
        by_clean = abandoned(clean(project, print, everything=False, dry_run=True))
        assert abandoned(leftovers(DockerExecutor(checkout.root, ""))) == by_clean
        return by_clean

    assert not would_go()
    process.terminate()
    finished(process).exits(130)
    assert would_go()


def test_layers_under_a_kept_snapshot_stay_and_do_not_count():
    stored = [
        Stored("deps", "base", 9),
        Stored("today", "deps", 9),
        Stored("yesterday", "deps", 8),
        Stored("old deps", "base", 2),
        Stored("last pass", "old deps", 2),
        Stored("old", "old deps", 1),
    ]

    assert [each.id for each in surplus_snapshots(stored, 2, ["last pass"])] == ["old"]


def test_an_output_folder_is_the_users_and_can_be_used_again(checkout, tmp_path):
    checkout.configure(
        defaults={"host": True}, suites={"a": {"run": "true"}, "b": {"run": "false"}}
    )
    checkout.run("a", "--output", "out").exits(0)
    first = checkout.report()
    (checkout.root / "out/notes.txt").write_text("mine")

    checkout.run("b", "--output", "out").exits(1)

    assert first["path"] == str(checkout.root / "out")
    assert checkout.statuses(first["run"]) == {"a": "passed"}
    checkout.matrixkit("clean", "--all").exits(0)
    shutil.move(checkout.root / "out", tmp_path / "moved")
    assert checkout.statuses(tmp_path / "moved") == {"b": "failed"}
    assert (tmp_path / "moved/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("matrixkit.yaml", "is a file"),
        ("..", "holds the project"),
        (".matrixkit/runs/mine", "among the kept runs"),
        ("data", "not from a matrixkit record"),
    ],
)
def test_an_output_folder_that_would_lose_something_is_refused(checkout, output, problem):
    checkout.write({"data/cells/a.csv": "1"}).configure(suites={"a": {"host": True, "run": "true"}})

    assert problem in checkout.run("--output", output).exits(2).err
    assert (checkout.root / "data/cells/a.csv").read_text() == "1"


def test_two_runs_cannot_share_an_output_folder(checkout):
    checkout.configure(suites={"a": {"host": True, "run": "sleep 600"}})
    runs = [checkout.start("matrixkit", "run", "--output", "out") for _ in range(2)]

    (refused,) = wait_for(lambda: [run for run in runs if run.poll() is not None])

    assert "another run is writing" in finished(refused).exits(2).err

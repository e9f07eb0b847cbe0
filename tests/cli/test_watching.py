"""A run as it is seen, and stopped, from a second terminal."""

import json
import os
import signal
from xml.etree import ElementTree

import pytest
from support.checkout import NOXFILE, finished, wait_for
from support.gated_cells import BackgroundRun, GatedCells, on_rpus, pool
from support.users import other_users

from matrixkit.agent import identity
from matrixkit.record.store import RunStore
from matrixkit.source.record_files import PLAN_FILE


def as_json(checkout, *words, **options):
    return json.loads(checkout.matrixkit(*words, "--json", **options).exits(0).out)


def waiting_for(path):
    return f'until [ -e "{path}" ]; do sleep 0.05; done'


def follow(checkout, tmp_path, *words):
    """Start `logs -f`. Returns the process, and a function that reads its output so far."""
    path = tmp_path / f"followed-{'-'.join(words)}"
    with path.open("wb") as file:
        return checkout.start("matrixkit", "logs", "-f", *words, stdout=file), path.read_text


def test_a_live_run_in_every_command(checkout, tmp_path):
    gates = GatedCells(tmp_path)
    suites = {f"c{number}": on_rpus(2) for number in range(8)}
    gates.configure(checkout, {"host": True}, suites, size=3)
    run = BackgroundRun(checkout)
    gates.wait_until_running("c0")

    elsewhere = as_json(checkout, "status", cwd=tmp_path)
    held = {each["id"]: each["cell"] for each in elsewhere["devices"] if each["pool"] == "rpu"}
    assert held == {"0": "c0", "1": "c0", "2": None}
    assert [each["cell"] for each in elsewhere["waiting"]] == list(suites)[1:]
    [listed] = as_json(checkout, "runs")
    assert (listed["state"], listed["totals"]) == ("running", {"running": 1, "waiting": 7})
    assert checkout.statuses("latest") == dict.fromkeys(suites, "waiting") | {"c0": "running"}
    for form in ("text", "markdown", "html", "junit"):
        text = checkout.matrixkit("report", "--format", form).exits(3).out
        assert "running" in text
        assert "no result came back" not in text
    assert ElementTree.fromstring(text).get("errors") == "1"
    assert checkout.ids("--failed") == []

    # As by Ctrl-Z. The id is all that another checkout knows of it.
    os.killpg(run.process.pid, signal.SIGSTOP)
    checkout.matrixkit("cancel", listed["run"][-6:], cwd=tmp_path).exits(0)

    assert run.process.poll() == 130
    assert as_json(checkout, "status")["running"] == []
    assert as_json(checkout, "runs")[0]["totals"] == {"cancelled": 8}
    assert "no run of this project is live" in checkout.matrixkit("cancel").exits(2).err


def test_cancel_among_several_runs_and_under_nox(checkout):
    checkout.configure(suites={"a": {"run": "sleep 600"}, "b": {"run": "sleep 600"}})
    runs = [checkout.start("matrixkit", "run", "a"), checkout.start("nox", "-s", "examples(b)")]
    wait_for(lambda: len(as_json(checkout, "status")["running"]) == 2, "both cells to run")

    assert "2 runs are live" in checkout.matrixkit("cancel").exits(2).err
    assert [each.poll() for each in runs] == [None, None]
    checkout.matrixkit("cancel", "--all").exits(0)

    assert [each.poll() for each in runs] == [130, 130]


def test_cancel_while_nox_runs_a_session_of_the_user(checkout):
    between = "@nox.session(python=False)\ndef between(s): s.run('sh', '-c', '>on; sleep 600')\n"
    checkout.write({"noxfile.py": f"import nox\n{NOXFILE}{between}"})
    checkout.configure(suites={"a": {"run": "true"}, "b": {"run": "true"}})
    nox = checkout.start("nox", "-s", "examples(a)", "between", "examples(b)")
    wait_for((checkout.root / "on").exists)

    checkout.matrixkit("cancel").exits(0)

    assert nox.poll() == 130
    assert checkout.statuses() == {"a": "passed", "b": "cancelled"}


def test_another_user_sees_a_run_but_only_root_may_stop_it(checkout):
    with other_users() as users:
        owner, other = users.checkout(), users.checkout()
        suite = {"run": "sleep 600", "matrix": {"n": [1, 2, 3]}, **on_rpus(1)}
        owner.configure(accelerators=pool(1), suites={"t": suite})
        owner.home.chmod(0o700)
        process = owner.start("matrixkit", "run")
        [held] = wait_for(lambda: as_json(other, "status")["running"], "a cell to run")
        assert len(as_json(other, "status")["waiting"]) == 2

        assert f"user{owner.uid}" in other.matrixkit("cancel", held["run"]).exits(3).err
        assert process.poll() is None
        checkout.env["MATRIXKIT_LOCK_DIR"] = owner.env["MATRIXKIT_LOCK_DIR"]
        checkout.matrixkit("cancel", held["run"]).exits(0)

        assert process.poll() == 130
        assert {path.lstat().st_uid for path in owner.root.rglob("*")} == {owner.uid}


def test_a_pid_that_was_used_again_is_not_taken_for_the_run():
    own = identity.own_identity()
    assert identity.live_pid(own) == os.getpid()
    assert identity.live_pid(own.rpartition(" ")[0] + " 1") is None
    assert identity.live_pid(f"elsewhere {own.partition(' ')[2]}") is None


def test_following_a_cell_through_setup_steps_and_a_retry(checkout, tmp_path):
    steps = [
        {"name": "first", "run": "echo first $MATRIXKIT_ATTEMPT"},
        {"name": "last", "run": ["echo last", waiting_for(tmp_path / "end"), "exit 1"]},
    ]
    setup = f"echo installing; {waiting_for(tmp_path / 'begin')}"
    checkout.configure(suites={"a": {"setup": setup, "steps": steps, "retries": 1}})
    run = BackgroundRun(checkout)
    wait_for(lambda: "installing" in checkout.matrixkit("logs", "a").out, "the set-up's log")
    whole, read_whole = follow(checkout, tmp_path, "a")
    step, read_step = follow(checkout, tmp_path, "a", "--step", "first")
    wait_for(lambda: "installing" in read_whole())

    (tmp_path / "begin").touch()
    wait_for(lambda: "\nlast\n" in read_whole() and read_step() == "first 1\n")
    (tmp_path / "end").touch()

    run.exits(1)
    assert "failed" in finished(whole).exits(0).err
    finished(step).exits(0)
    attempts = [checkout.matrixkit("logs", "a", "--attempt", n).exits(0).out for n in (1, 2)]
    assert read_whole() == "installing\n" + "".join(attempts)
    assert read_step() == "first 1\nfirst 2\n"
    assert checkout.matrixkit("logs", "a").out == attempts[1] == checkout.cells()["a"]["output"]
    assert "only 2 attempts" in checkout.matrixkit("logs", "a", "--attempt", 3).exits(2).err
    assert "'first'" in checkout.matrixkit("logs", "a", "--step", "frist").exits(2).err


def test_logs_of_failed_setup_a_service_and_a_skipped_cell(checkout):
    suites = {
        "broken": {"setup": "echo no such package; exit 1", "run": "true"},
        "served": {"run": "true", "services": {"api": {"run": "echo listening; sleep 600"}}},
        "off": {"run": "true", "skip": "not today"},
    }
    checkout.configure(suites=suites).run().exits(1)

    assert "no such package" in checkout.matrixkit("logs", "broken", "-f").exits(0).out
    assert "listening" in checkout.matrixkit("logs", "served", "--service", "api").exits(0).out
    assert "not today" in checkout.matrixkit("logs", "off").exits(3).err
    checkout.run("nothing").exits(2)
    assert "this is an earlier run" in checkout.matrixkit("logs", "served").exits(0).err


def test_following_ends_with_its_reader_or_with_a_killed_run(checkout, tmp_path):
    checkout.configure(suites={"a": {"run": "echo begun; sleep 600"}})
    run = BackgroundRun(checkout)
    run.wait_for_text("running")
    staying, read = follow(checkout, tmp_path, "a")
    leaving = checkout.start("matrixkit", "logs", "a", "-f")

    assert leaving.stdout.readline() == b"begun\n"
    leaving.stdout.close()
    assert (leaving.wait(60), b"Error" in leaving.stderr.read()) == (0, False)
    wait_for(read)
    run.process.kill()

    assert "was killed" in finished(staying).exits(0).err
    assert as_json(checkout, "runs")[0]["state"] == "killed"
    assert checkout.statuses() == {"a": "missing"}


def test_a_run_is_starting_until_it_has_a_record_or_an_error(tmp_path):
    store = RunStore(tmp_path)
    start = store.mark_start(None)
    assert store.is_starting()
    start.set_problem("no cell matches")
    assert not store.is_starting()

    store.mark_start(None)
    folder, lock = store.create_folder(store.next_id(None), None)
    os.close(lock)
    assert store.is_starting()
    (folder / PLAN_FILE).touch()
    assert not store.is_starting()


@pytest.mark.parametrize("words", [["status"], ["runs"], ["cancel", "--all"]], ids=" ".join)
def test_looking_creates_nothing(checkout, words):
    checkout.configure(suites={"a": {"run": "true"}}).matrixkit(*words).exits(0)

    assert not (checkout.root / ".matrixkit").exists()
    assert not os.path.exists(checkout.env["MATRIXKIT_LOCK_DIR"])

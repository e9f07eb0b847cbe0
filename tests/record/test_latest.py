"""Which run is the latest: not by the clock, and not an older one where the last left no record."""

import os
import shutil
import subprocess
import sys

import pytest
from support import quick
from support.checkout import finished, wait_for

from matrixkit.record.store import RUN_ID, new_run_id

CONFIG = """
defaults: {host: true}
suites:
  a: {run: test ! -e a-broken}
  b: {run: test ! -e b-broken}
  keyed: {run: "true", secrets: NO_SUCH_TOKEN, manual: true}
"""
CI = {"CI": "true"}
YEAR = 365 * 86400


def run_with_clock_moved(checkout, seconds, *words):
    program = (
        f"import sys, time; real = time.time; time.time = lambda: real() + {seconds}\n"
        "from matrixkit.cli.main import main; sys.exit(main())"
    )
    quick.starts_run()
    command = [sys.executable, "-c", program, "run", *words]
    done = subprocess.run(command, cwd=checkout.root, env=checkout.env, capture_output=True)
    return done.returncode


def test_ids_rise_while_the_clock_stands_or_goes_back():
    ids = [new_run_id(1_800_000_000.9995)]
    for now in (1_800_000_000.9995, 1_700_000_000, 5, 5, 5):
        ids.append(new_run_id(now, ids))

    assert ids == sorted(set(ids))
    assert all(map(RUN_ID.fullmatch, ids))
    assert new_run_id(1_900_000_000, ids).startswith("20300317-174640-")


def test_the_run_made_last_is_the_latest_whatever_the_clock_says(checkout):
    checkout.configure(CONFIG, keep={"runs": 1})
    assert run_with_clock_moved(checkout, YEAR, "a") == 0
    green = checkout.report()["run"]
    checkout.write({"a-broken": ""})
    assert run_with_clock_moved(checkout, -YEAR, "a") == 1

    # Looking at an older run keeps it for longer, but never in place of the latest.
    checkout.report(green)
    checkout.matrixkit("clean").exits(0)

    checkout.matrixkit("report").exits(1)
    assert checkout.ids("--failed") == ["a"]
    assert "it ended as recorded: failed" in checkout.matrixkit("repro", "a").exits(1).text
    assert f"from its pass in run {green}" in checkout.matrixkit("why", "a").out
    checkout.matrixkit("clean", "--all").exits(0)
    (checkout.root / "a-broken").unlink()
    checkout.run("a").exits(0)
    assert checkout.cells()["a"]["trend"] == "fixed"
    assert checkout.ids("--failed") == []


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["keyed"], "NO_SUCH_TOKEN"),
        (["nothing"], "no cell matches 'nothing'"),
        (["--no-such-option"], "--no-such-option"),
        (["--config", "broken.yaml"], "broken.yaml"),
    ],
)
def test_a_run_that_could_not_start_is_not_hidden_by_an_older_one(checkout, words, why):
    checkout.configure(CONFIG).write({"broken.yaml": "suites: ["}).run("a").exits(0)
    checkout.run(*words).exits(2)

    said = checkout.matrixkit("report").exits(0).out
    in_ci = checkout.matrixkit("report", "--format", "json", env=CI).exits(3).out

    assert "the last run could not start" in said
    assert why in said
    assert why in in_ci
    assert '"ok": false' in in_ci


def test_only_a_later_run_makes_the_report_current_again(checkout):
    checkout.configure(CONFIG).run("nothing").exits(2)
    assert "could not start" in checkout.matrixkit("report", env=CI).exits(3).err

    checkout.run("a").exits(0)
    checkout.run("--help").exits(0)
    checkout.matrixkit("list", "nothing").exits(2)

    assert "earlier run" not in checkout.matrixkit("report", env=CI).exits(0).out
    green = checkout.report()["run"]
    checkout.run("nothing").exits(2)
    checkout.matrixkit("report", green, env=CI).exits(0)


def test_an_output_folder_that_was_not_replaced_or_has_gone(checkout):
    checkout.configure(CONFIG).run("a", "--output", "out").exits(0)
    checkout.run("nothing", "--output", "out").exits(2)
    checkout.run("a", "--output", "other").exits(0)

    assert "could not start" in checkout.matrixkit("report", "out", env=CI).exits(3).out
    checkout.matrixkit("report", "other", env=CI).exits(0)
    shutil.rmtree(checkout.root / "other")
    assert "was moved or deleted" in checkout.matrixkit("report", env=CI).exits(3).out


def test_a_run_that_is_killed_before_it_has_a_record(checkout, tmp_path):
    checkout.configure(CONFIG).commit()
    checkout.run("a").exits(0)
    # A git that waits for matrixkit to die.
    (tmp_path / "git").write_text(
        f"#!/bin/sh\ntouch {tmp_path}/asked\nwhile kill -0 $PPID; do sleep 0.1; done\n"
    )
    (tmp_path / "git").chmod(0o755)
    process = checkout.start("matrixkit", "run", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    wait_for((tmp_path / "asked").exists)
    process.kill()
    finished(process)

    assert "the last run did not start" in checkout.matrixkit("report", env=CI).exits(3).out


def test_the_reason_is_stored_without_secrets(checkout):
    checkout.configure(CONFIG).run("sk-123456", env={"NO_SUCH_TOKEN": "sk-123456"}).exits(2)

    assert "no cell matches '***'" in checkout.matrixkit("report").exits(2).err


def test_failed_goes_by_each_cells_own_latest_result(checkout):
    checkout.configure(CONFIG, keep={"runs": 1}).write({"a-broken": "", "b-broken": ""})
    checkout.run().exits(1)
    checkout.run("a").exits(1)
    assert checkout.ids("--failed") == ["a", "b"]

    (checkout.root / "a-broken").unlink()
    checkout.run("a").exits(0)
    checkout.run("b", "--set", "skip=not now").exits(3)
    checkout.matrixkit("clean", "--all").exits(0)

    assert checkout.ids("--failed") == ["b"]


def test_failed_remembers_a_cell_that_never_had_its_turn(checkout):
    checkout.configure(CONFIG).write({"a-broken": "", "b-broken": ""})
    checkout.run("-x", "-j1").exits(1)
    by_status = {status: cell for cell, status in checkout.statuses().items()}
    for name in ("a-broken", "b-broken"):
        (checkout.root / name).unlink()

    checkout.run(by_status["failed"]).exits(0)

    assert checkout.ids("--failed") == [by_status["cancelled"]]
    checkout.run("--failed").exits(0)
    assert checkout.ids("--failed") == []

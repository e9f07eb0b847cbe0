"""`run --blame`, by itself and as a scheduled run in shards has it."""

import json
import shutil
from dataclasses import replace

from msgspec import structs
from support.explaining import Releases
from support.reporting import RecordBuilder
from support.webhooks import Chat

from matrixkit.ci.history import write_history
from matrixkit.explain.new_failures import is_new_failure, may_hold_culprit
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.state import State
from matrixkit.model.change import Change
from matrixkit.model.result import Outcome, Past, Result, RunStamp, Status
from matrixkit.record.origin import Origin


def culprits(checkout, *runs):
    return {
        name: cell["culprit"] and (cell["culprit"]["name"], cell["culprit"]["after"])
        for name, cell in checkout.cells(*runs).items()
    }


def test_the_second_week_names_a_commit_and_a_release(checkout, new_checkout, tmp_path):
    releases = Releases(tmp_path / "releases")
    releases.publish("tinytok", "0.9", "def encode(text, pad): pass")
    install = {"run": releases.quick_install("tinytok"), "inputs": []}
    suites = {
        "tokens": {"setup": install, "run": "python -c 'import tinytok; tinytok.encode(1, pad=1)'"},
        "model": {"run": "python model.py", "matrix": {"size": [1, 2]}, "runner": "other"},
    }
    checkout.configure(suites=suites, notify=[{"slack": "SLACK"}])
    checkout.write({"model.py": "shape = [4]\nshape[0]"}).commit()

    def week(name, *options):
        """Each job has a new clone, and knows of earlier weeks only what it is handed."""
        folder = tmp_path / name
        checkout.matrixkit("ci", "plan", "--output", folder / "plan").exits(0)
        for runner in ("none", "other"):
            job = new_checkout(f"{name}-{runner}")
            job.git("clone", "-q", checkout.root, ".")
            job.run("--runner", runner, "--shard", "1/1", "--output", folder / runner, *options)
            shutil.rmtree(job.root)
        return folder

    history = tmp_path / "history"
    checkout.matrixkit("ci", "history", week("first"), "--output", history).exits(0)
    releases.publish("tinytok", "1.0", "def encode(text): pass")
    checkout.commit("before")
    bad = checkout.write({"model.py": "shape = []\nshape[0]"}).commit("Drop the batch axis")
    checkout.commit("after")
    second = week("second", "--blame", "2", "--against", history)
    with Chat() as chat:
        checkout.matrixkit("notify", second, "--against", history, env=chat.env).exits(0)
        message = chat.text("slack")

    by_commit = ("source", bad)
    expected = {"tokens": ("tinytok", "1.0"), "model/1": by_commit, "model/2": by_commit}
    assert culprits(checkout, second) == expected
    assert message.count("Drop the batch axis") == 1
    for text in (message, *(report(checkout, second, each) for each in FORMATS)):
        assert f"commit {bad[:12]}" in text
        assert "package tinytok: 0.9 → 1.0" in text
    reasons = [cell["culprit_reason"] for cell in checkout.report(second)["cells"]]
    assert sum("which fails alike" in reason for reason in reasons) == 1


FORMATS = ("text", "markdown", "html", "junit")


def report(checkout, run, name):
    return checkout.matrixkit("report", run, "--format", name).exits(1).out


def test_blame_keeps_to_its_limits_and_to_the_verdict(checkout, tmp_path):
    hangs_in_a_trial = f"grep good state || {{ mkdir {tmp_path}/once || sleep 600; exit 5; }}"
    suites = {
        "slow": {"run": hangs_in_a_trial, "matrix": {"n": [1]}},
        "after": {"run": "true", "needs": "slow"},
        "old": {"run": "false"},
    }
    checkout.configure(suites=suites).write({"state": "good"}).commit()
    checkout.run("--blame", "1").exits(1)
    assert json.dumps(checkout.report()).count('"culprit_reason": null') == 3
    checkout.write({"state": "bad"}).commit()

    done = checkout.nox("-s", "examples", "--", "--blame", "1", "--blame-timeout", "1s").exits(1)

    cells = checkout.cells()
    assert "the time for blame ran out" in cells["slow/1"]["culprit_reason"]
    assert "the time for blame ran out" in done.out
    assert cells["after"]["culprit_reason"] is cells["old"]["culprit_reason"] is None
    assert checkout.report()["exit_status"] == 1


def run_at(folder, number, status="passed"):
    """A record of the cell `a`, whose run id and commit are made of that digit."""
    commit = str(number) * 40
    stamp = RunStamp(commit=commit[:12])
    builder = RecordBuilder(folder / commit).add("a", status, stamp=stamp, run_id=str(number))
    record = builder.finish()
    return replace(record, plan=structs.replace(record.plan, origin=Origin(commit=commit)))


def test_a_cell_that_passed_later_does_not_share_a_bad_commit(tmp_path):
    passes = [RecordedCell.of(run_at(tmp_path, number), "a") for number in (1, 2, 3, 5)]
    culprit = Change("commit", "source", "3" * 40, "4" * 40)

    cleared = [may_hold_culprit(each, passes[1], culprit) for each in passes]

    assert cleared == [False, False, False, True]


def test_a_pass_that_history_carried_over_keeps_its_commit(tmp_path):
    first, second = run_at(tmp_path, 1), run_at(tmp_path, 2, "cancelled")
    write_history(second, first, tmp_path / "history")

    assert State.of(RecordedCell.read(tmp_path / "history", "a")).source.commit == "1" * 12
    assert State.of(RecordedCell.of(first, "a")).source.commit == "1" * 40


def test_options_that_would_waste_a_run_are_refused_first(checkout):
    checkout.configure(suites={"s": {"run": "true"}})

    for words in ("--against x", "--blame 1 --against ./absent", "--blame 1 --blame-timeout 5"):
        checkout.run(*words.split()).exits(2)


def test_an_error_of_the_machine_does_not_make_a_failure_old():
    def is_new(*earlier):
        past = tuple(Past(run_id="", status=each) for each in earlier)
        return is_new_failure(Result(id="s", outcome=Outcome(status=Status.FAILED), past=past))

    assert is_new(Status.PASSED, Status.ERROR)
    assert not is_new(Status.PASSED, Status.TIMEOUT, Status.ERROR)
    assert not is_new()

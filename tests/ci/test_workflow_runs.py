"""The generated workflows' own steps, from the plan to the report and the message."""

import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.github import Artifacts, GitHub
from support.webhooks import TOKEN, Chat

CONFIG = """
defaults: {host: true, only_if_changed: [shared.txt]}
suites:
  demo:
    discover: {root: demo, files: "*.sh"}
    owners: [U012ABCDEF, ou_0123abcd]
    secrets: DATA_TOKEN
    caches: {ccache: .ccache}
  gpu:
    run: cd "$MATRIXKIT_ARTIFACTS" && mkdir 12:30 && touch 12:30/a? '12:30/a*' $'b\\n'
    runner: [self-hosted, gpu]
    tags: slow
  board: {run: "true", runner: board, skip: the board is away}
notify:
  - {lark: LARK, signing_key: LARK_KEY, when: change}
  - {slack: SLACK}
"""


@pytest.fixture
def chat():
    with Chat() as server:
        yield server


@pytest.fixture
def github(checkout, chat, tmp_path):
    # pip would take seconds in each job, so `install` links to the matrixkit under test.
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ "$2" = venv ] && exec mkdir -p "$3/bin"\nexec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    link = f'ln -s "{Path(sys.executable).with_name("matrixkit")}" "$VIRTUAL_ENV/bin"'
    common = {"python": str(python), "install": ["test ! -e uninstallable", link]}
    workflows = {
        "weekly": {**common, "schedule": "0 16 * * 6", "shards": 2},
        "pull": {**common, "pull_request": True, "tag": "not slow"},
    }
    checkout.configure(CONFIG, ci=workflows)
    checkout.write({"demo/a.sh": 'test "$DATA_TOKEN"', "demo/b.sh": "echo 'Error: no'; exit 7"})
    checkout.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
    checkout.matrixkit("ci", "github").exits(0)
    checkout.commit()
    with Artifacts() as artifacts:
        yield GitHub(checkout, tmp_path / "jobs", artifacts, {**chat.env, "DATA_TOKEN": "s3cr3t"})


def pull_request(base, *, draft=False, labels=()):
    named = [{"name": name} for name in labels]
    return {"pull_request": {"base": {"sha": base}, "draft": draft, "labels": named}}


def test_three_sundays(github, checkout, chat):
    first = github.run("weekly", "schedule")
    shards = {(j.matrix["runner"], j.matrix["shard"]): j for j in first.jobs["shards"]}
    assert {name: (job.result, job.matrix["runs_on"]) for name, job in shards.items()} == {
        ("none", "1/2"): ("success", ["ubuntu-latest"]),
        ("none", "2/2"): ("failure", ["ubuntu-latest"]),
        ("self-hosted,gpu", "1/1"): ("success", ["self-hosted", "gpu"]),
        ("board", "1/1"): ("success", ["ubuntu-latest"]),
    }, first.log
    expected = {"demo/a": "passed", "demo/b": "failed", "gpu": "passed", "board": "skipped"}
    assert (first.statuses, first.results["report"]) == (expected, ["failure"])
    for name in ("junit.xml", "report.html"):
        assert "demo/b" in (first.artifacts["matrixkit-report"] / name).read_text()
    download = first.artifacts["matrixkit-report"]
    logs = re.findall(r'href="([^"]+\.log)"', (download / "report.html").read_text())
    assert len(logs) == 3
    assert all(log.startswith("records/") and (download / unquote(log)).is_file() for log in logs)
    for service, mention in (("lark", "<at id=ou_0123abcd>"), ("slack", "<@U012ABCDEF>")):
        text = chat.text(service)
        link = f"https://github.invalid/org/repo/actions/runs/{first.id}"
        for part in ("FAILED: org/repo · matrixkit weekly", "demo/b", mention, link):
            assert part in text
    assert TOKEN not in first.log

    second = github.run("weekly", "schedule", lose=lambda matrix: True)
    assert set(second.statuses.values()) == {"missing"}
    assert second.results["report"] == ["failure"]
    assert all("4 with no result" in chat.text(service) for service in chat.taken)

    # The first Sunday's results have outlasted the second, on machines that keep nothing.
    checkout.write({"demo/a.sh": "exit 1"}).commit()
    third = github.run("weekly", "schedule", lose=lambda matrix: matrix["runner"] != "none")
    assert {name: (cell["status"], cell["trend"]) for name, cell in third.cells.items()} == {
        "demo/a": ("failed", "new"),
        "demo/b": ("failed", "still"),
        "gpu": ("missing", None),
        "board": ("missing", None),
    }, third.log
    assert "2 with no result · 1 new · 1 still red" in chat.text("slack")


def test_by_hand_runs_what_is_named_and_leaves_the_history_alone(github, chat):
    del github.secrets["SLACK"]
    run = github.run("weekly", "workflow_dispatch", inputs={"patterns": " examples(gpu)\nboard "})
    assert run.statuses == {"gpu": "passed", "board": "skipped"}, run.log
    assert run.results == {"plan": ["success"], "shards": ["success"] * 2, "report": ["success"]}
    kept = run.artifacts["matrixkit-shard-1"].glob("cells/*/*-artifacts/**/*")
    assert sorted(path.name for path in kept) == ["12_30", "a_", "a_.~1~", "b_"]
    assert "matrixkit-history-weekly" not in run.artifacts
    assert chat.requests == 0
    assert "warning: SLACK is unset" in run.log


def test_a_secret_of_many_lines_does_not_empty_the_plan(github, checkout):
    github.secrets["DATA_TOKEN"] = json.dumps({"keys": [{"id": "k-1"}, {}], "to": []}, indent=2)
    label = 'a "{quoted}" [\\] é'
    config = checkout.root / "matrixkit.yaml"
    config.write_text(config.read_text().replace("[self-hosted, gpu]", json.dumps([label])))
    checkout.commit()
    run = github.run("weekly", "workflow_dispatch", inputs={"patterns": "gpu"})
    assert (run.statuses, run.results["report"]) == ({"gpu": "passed"}, ["success"]), run.log
    assert run.jobs["shards"][0].matrix["runs_on"] == [label]


def test_a_plan_that_github_withholds_is_red_and_the_report_says_why(github):
    github.secrets["DATA_TOKEN"] = "self-hosted"
    run = github.run("weekly", "workflow_dispatch", inputs={"patterns": "gpu"})
    assert run.results == {"plan": ["success"], "shards": [], "report": ["failure"]}
    assert run.statuses == {"gpu": "missing"}
    assert "::error::No shard ran: GitHub withheld the plan" in run.log
    assert "as one line" in (run.jobs["report"][0].folder / "GITHUB_STEP_SUMMARY").read_text()


def test_a_green_record_from_a_job_that_failed_is_not_trusted(github, checkout, chat):
    """As when a job that is run again dies, and leaves the first attempt's record in place."""
    file = checkout.root / ".github/workflows/matrixkit-weekly.yml"
    cleaning = "run: matrixkit clean\n        continue-on-error: true"
    file.write_text(file.read_text().replace(cleaning, "run: exit 1"))
    run = github.run("weekly", "workflow_dispatch", inputs={"patterns": "gpu"})
    assert run.results["report"] == ["failure"]
    assert "NO VERDICT" in chat.text("lark")


@pytest.mark.parametrize(
    "typed", ["--set=run=touch${{IFS}}{0}", "\"; touch {0} #'$(touch {0})`touch {0}` *\njobs=[]"]
)
def test_a_hostile_pattern_stays_text_and_the_failure_is_announced(github, chat, tmp_path, typed):
    mark = tmp_path / "mark"
    run = github.run("weekly", "workflow_dispatch", inputs={"patterns": typed.format(mark)})
    assert "no cell matches" in run.log
    assert run.results == {"plan": ["failure"], "shards": [], "report": ["failure"]}
    assert not mark.exists()
    assert all(f"actions/runs/{run.id}" in chat.text(service) for service in chat.taken)


def test_a_run_that_cannot_install_matrixkit_is_still_announced(github, checkout, chat):
    checkout.write({"uninstallable": ""}).commit()
    chat.scripted = [(500, "rollup_error", {})]
    run = github.run("weekly", "schedule")
    assert run.results["report"] == ["failure"]
    assert all("NO VERDICT" in chat.text(service) for service in chat.taken)
    assert not run.artifacts


def test_pull_requests_run_only_what_changed(github, checkout, chat):
    base = checkout.git("rev-parse", "HEAD")
    checkout.git("checkout", "-qb", "topic")
    checkout.write({"README.md": "words"}).commit()
    draft = github.run("pull", "pull_request", pull_request(base, draft=True))
    assert draft.results == {"plan": [], "shards": [], "report": []}

    docs = github.run("pull", "pull_request", pull_request(base))
    assert docs.results == {"plan": ["success"], "shards": [], "report": ["success"]}, docs.log
    assert "nothing to run: no change affects" in docs.jobs["report"][0].log

    checkout.write({"demo/a.sh": "exit 2"}).commit()
    code = github.run("pull", "pull_request", pull_request(base, labels=["clear-cache"]))
    assert (code.statuses, code.results["report"]) == ({"demo/a": "failed"}, ["failure"])
    assert not any("history" in name for name in code.artifacts)
    assert chat.requests == 0

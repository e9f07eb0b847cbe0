"""`matrixkit ci github`: what it writes, what the linters make of it, and `--check`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import needs
from support.origins import GIT_ORIGIN, installed_from

from matrixkit.ci.files import warnings, workflow_files
from matrixkit.config.file import parse_config
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project

SUITES = """
runtimes: {cpu: {host: true}}
suites:
  tunix/a: {run: "true", secrets: WANDB_KEY, caches: {ccache: .ccache}, tags: slow}
  "it's": {run: "true", accelerator: gpu}
"""
EVERY_KIND = """
notify:
  - {lark: LARK_WEBHOOK_URL, signing_key: LARK_KEY}
  - {slack: SLACK_WEBHOOK_URL, when: always}
ci:
  weekly: {schedule: "0 16 * * 6"}
  blaming: {schedule: "0 16 * * 6", pull_request: true, blame: 3}
  nightly: {schedule: "0 10 * * *", select: ["tunix/*"]}
  pull: {pull_request: true, tag: not slow}
  by-hand:
  all:
    schedule: ["*/15 0-6 1,15 JAN-jun mon-fri", "5 4 * * 0"]
    push: [main, "v1/**"]
    pull_request: true
    select: "it's"
    runtime: cpu
    shards: 256
    runner: [self-hosted, linux]
    report_runner: ubuntu-24.04
    timeout: 30h
    install: [pip install uv, 'uv pip install "git+https://x:$READ_TOKEN@example.invalid/m"']
    prepare: docker info
    secrets: READ_TOKEN
    checkout_token: READ_TOKEN
    clear_cache_label: "don't cache"
"""
WEEKLY = {"weekly": {"schedule": "0 16 * * 6"}}


@pytest.fixture(autouse=True)
def installed_from_git(checkout, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed_from(checkout, tmp_path, GIT_ORIGIN))


def written(checkout, name):
    return checkout.root / f".github/workflows/matrixkit-{name}.yml"


def test_every_kind_of_workflow_passes_actionlint_and_zizmor(checkout, monkeypatch):
    with_registry = f"registry: ghcr.io/acme/s{SUITES}  built: {{image: a, run: x}}{EVERY_KIND}"
    checkout.configure(with_registry).write({"sub/ml.yaml": SUITES + EVERY_KIND}).commit()
    done = checkout.matrixkit("ci", "github").exits(0)
    assert "weekly: it's needs a gpu, which ubuntu-latest lacks" in done.err
    nested = workflow_files(load_project(checkout.root / "sub/ml.yaml"))
    assert [file.present for file in nested] == [None] * 6
    nested[0].update()
    assert "working-directory: sub" in nested[0].wanted
    assert "matrixkit run --config ml.yaml" in nested[0].wanted

    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}")
    for command in (
        [needs.program("actionlint"), "-shellcheck", needs.program("shellcheck")],
        [needs.program("zizmor"), "--offline", "--persona=pedantic", "--strict-collection", "."],
    ):
        linted = subprocess.run(command, cwd=checkout.root, capture_output=True, text=True)
        assert linted.returncode == 0, linted.stdout + linted.stderr


def test_triggers_and_secrets(checkout):
    checkout.configure(SUITES + EVERY_KIND)
    files = workflow_files(load_project(checkout.root / "matrixkit.yaml"))
    texts = {file.path.stem.removeprefix("matrixkit-"): file.wanted for file in files}
    weekly, pull = (yaml.safe_load(texts[name]) for name in ("weekly", "pull"))
    assert list(weekly[True]) == ["schedule", "workflow_dispatch"]
    assert list(pull[True]) == ["pull_request"]
    assert {"ready_for_review", "labeled"} < set(pull[True]["pull_request"]["types"])
    assert [w["concurrency"]["cancel-in-progress"] for w in (weekly, pull)] == [False, True]
    jobs = {name: str(job) for name, job in weekly["jobs"].items()}
    assert [name for name, job in jobs.items() if "secrets.WANDB_KEY" in job] == ["shards"]
    assert [name for name, job in jobs.items() if "secrets.LARK_KEY" in job] == ["report"]
    assert "exec matrixkit run" in jobs["shards"]
    assert "LARK" not in texts["pull"]
    assert "ci fetch matrixkit-history-weekly" in texts["pull"]
    assert "--clear-cache=ccache" in texts["pull"]
    assert ("--fresh" in texts["weekly"], "--fresh" in texts["pull"]) == (True, False)


@pytest.mark.parametrize(
    ("limits", "seconds", "step", "job"),
    [
        ({}, 3600, "${{ runner.environment == 'github-hosted' && 345 || 405 }}", 420),
        ({"timeout": "1h", "blame_timeout": "90s"}, 90, 62, 77),
    ],
)
def test_blame_gets_the_commits_and_the_time(checkout, limits, seconds, step, job):
    entries = {"pull": {"pull_request": True, "blame": 2}}
    entries["weekly"] = {**WEEKLY["weekly"], "blame": 2, **limits}
    checkout.configure(SUITES, ci=entries)
    project = load_project(checkout.root / "matrixkit.yaml")
    pull, weekly = (file.wanted for file in workflow_files(project))
    assert "--blame" not in pull
    assert [each[:24] for each in warnings(project) if "blame" in each] == [
        "pull: blame does nothing"
    ]
    shards = yaml.safe_load(weekly)["jobs"]["shards"]
    [running] = [each for each in shards["steps"] if each["name"] == "Run the cells"]
    assert (running["timeout-minutes"], shards["timeout-minutes"]) == (step, job)
    assert shards["steps"][0]["with"]["fetch-depth"] == 0
    assert (
        'if [ -d "$work/plan/previous" ] && [ "$GITHUB_EVENT_NAME" != pull_request ]; then\n'
        f'  options+=(--blame 2 --blame-timeout {seconds}s --against "$work/plan/previous")\n'
    ) in running["run"]


def test_check_finds_absent_stale_and_left_over_files_and_writes_nothing(checkout):
    checkout.configure(SUITES, ci={**WEEKLY, "old": {}, "edited": {}})
    checkout.write({".github/workflows/matrixkit-mine.yml": "name: mine"})
    checkout.matrixkit("ci", "github").exits(0)
    with written(checkout, "edited").open("a") as file:
        file.write("# mine\n")
    checkout.configure(SUITES, ci={**WEEKLY, "new": {}, "edited": {}})
    out = checkout.matrixkit("ci", "github", "--check").exits(1).out
    for state in ("edited.yml is stale", "new.yml is absent", "old.yml is left over"):
        assert state in out
    assert not written(checkout, "new").exists()

    checkout.matrixkit("ci", "github").exits(0)
    checkout.matrixkit("ci", "github", "--check").exits(0)
    assert not written(checkout, "old").exists()
    checkout.configure(SUITES, ci={"mine": {}})
    assert "left as it is" in checkout.matrixkit("ci", "github").exits(2).err
    assert written(checkout, "mine").read_text() == "name: mine"


def test_this_repository_s_own_workflow_is_not_stale():
    files = workflow_files(load_project(Path(__file__).parents[2] / "matrixkit.yaml"))
    assert [(file.path.name, file.is_stale) for file in files] == [("matrixkit-weekly.yml", False)]


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{select: tunx}", "matrixkit.yaml:5: w: no cell matches 'tunx'"),
        ("{tag: fast}", "no selected cell matches --tag"),
        ("{runtime: gpu}", "there is no runtime 'gpu'"),
        ("{secrets: GITHUB_PAT, install: x}", "GitHub allows no secret named GITHUB_PAT"),
    ],
)
def test_a_workflow_that_could_not_work_is_not_written(checkout, entry, said):
    checkout.configure(f"{SUITES}ci: {{w: {entry}}}")
    with pytest.raises(UsageError, match=said):
        workflow_files(load_project(checkout.root / "matrixkit.yaml"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{w: {schedule: weekly}}", "five fields"),
        ("{w: {schedule: '0 24 * * *'}}", "'24' is no hour"),
        ("{w: {schedule: '0 0 * * 7'}}", "'7' is no day of the week"),
        ("{w: {schedule: '0 9-3 * * *'}}", "is no hour"),
        ("{w: {schedule: '* 16 * * 6'}}", "every 5 minutes at most"),
        ("{w: {shards: 257}}", "at most 256"),
        ("{w: {timeout: off}}", "limits every job"),
        ("{w: {install: 'echo ${{ github.head_ref }}'}}", "GitHub would replace"),
        ("{w: {select: '${{ secrets.A }}'}}", "GitHub would replace"),
        ("{w: {blame: true}}", "not a whole number"),
        ("{w: {blame_timeout: off}}", "limits every job"),
        ("{w: {runner: []}}", "label is empty"),
        ("{w: {cron: x}}", "unknown key 'cron'"),
        ("{install: pip install .}", "setting of one workflow"),
        ("{../w: {}}", "is not a name"),
        ("{w: {}, W: {}}", "only in case"),
    ],
)
def test_bad_entries(text, said):
    with pytest.raises(UsageError, match=f"matrixkit.yaml:6: .*{said}"):
        parse_config(f"{SUITES}ci: {text}")

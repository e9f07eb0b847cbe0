"""`ci plan --format gitlab|buildkite`: what it prints."""

import json
import re
import shlex
import subprocess
import sys
from uuid import UUID

import pytest
import yaml
from support import needs
from support.origins import COMMIT, GIT_ORIGIN, installed_from
from support.pipelines import Builds, gitlab_jobs, gitlab_tags, interpolated, printed_by_plan

from matrixkit.ci.buildkite_history import NoHistory, last_build
from matrixkit.model.errors import UsageError
from matrixkit.record.origin import find_origin
from matrixkit.record.record import read_record
from matrixkit.record.timings import read_timings

CONFIG = """
runtimes: {cpu: {host: true}}
defaults: {run: "true"}
suites:
  unit: {matrix: {n: [1, 2, 3]}}
  gpu: {runner: [gpu, "cuda=12.10", big], tags: slow}
  board: {runner: board, skip: away}
notify: [{lark: LARK, signing_key: LARK_KEY}]
"""
WEEKLY = {"schedule": "0 16 * * 6", "shards": 2, "timeout": "2h", "blame": 3, "install": "make"}
SCHEDULE = {"CI_PIPELINE_SOURCE": "schedule", "CI_COMMIT_REF_NAME": "main"}
SCHEDULE |= {"BUILDKITE_SOURCE": "schedule", "BUILDKITE_BRANCH": "main"}
each_format = pytest.mark.parametrize("name", ["gitlab", "buildkite"])


@pytest.fixture(autouse=True)
def installed_from_an_index(checkout, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed_from(checkout, tmp_path / "index", None))


def document(checkout, name, *words, env=None):
    return yaml.safe_load(printed_by_plan(checkout.root, "--format", name, *words, env=env)[0])


def scripts(checkout, name, *words, env=None):
    """Each shard's script and then the report's, as their shell gets them."""
    printed = document(checkout, name, *words, env=env)
    if name == "buildkite":
        return [step["command"] for step in interpolated(printed)["steps"]]
    return [job["script"][0] for job in gitlab_jobs(printed).values() if job["stage"] != "history"]


def selection(script):
    return shlex.split(re.search(r"^options=\((.*)\)$", script, re.MULTILINE)[1])


@pytest.mark.parametrize(("name", "schema"), [("gitlab", "gitlab-ci"), ("buildkite", "buildkite")])
def test_pipelines_fit_the_published_schema_and_pass_shellcheck(checkout, tmp_path, name, schema):
    entry = {**WEEKLY, "runner": "a$b=1e3", "report_runner": "small", "submodules": False}
    shared = {"registry": "registry.invalid/s", "overrides": {"gpu": {"image": "a"}}}
    checkout.configure(CONFIG, ci={"weekly": entry, "other": {}}, **shared).commit()
    files = []
    for words in (["--workflow=weekly"], [], ["--changed=HEAD"]):
        env = {**SCHEDULE, "CI_JOB_IMAGE": "python:3.12"}
        text, _ = printed_by_plan(checkout.root, "--format", name, *words, env=env)
        assert "ubuntu" not in text
        files.append(tmp_path / f"{len(files)}.yml")
        files[-1].write_text(text)
    check = [sys.executable, "-m", "check_jsonschema", f"--builtin-schema=vendor.{schema}", *files]
    prepare, *_, shard, report = scripts(checkout, name, "--workflow=weekly", env=SCHEDULE)
    lint = [needs.program("shellcheck"), "--shell=bash", "--severity=warning", "--exclude=SC2034"]
    for number, script in enumerate((prepare, shard, report)):
        lint.append(tmp_path / f"{number}.sh")
        lint[-1].write_text(re.sub(r"(?m)^(exec bash|END_).*", "", script))
    for command in (check, lint):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_gitlab_s_jobs(checkout):
    checkout.configure(CONFIG, ci={"weekly": {**WEEKLY, "runner": ["%a%", "$b", "c"]}})
    jobs = gitlab_jobs(document(checkout, "gitlab"))
    found = {n: (gitlab_tags(j), j["timeout"], j.get("allow_failure")) for n, j in jobs.items()}
    assert found == {
        "weekly shard 1 (1/2)": (["%a%", "$b", "c"], "195 minutes", False),
        "weekly shard 2 (2/2)": (["%a%", "$b", "c"], "195 minutes", False),
        "weekly shard 3 on gpu,cuda=12.10,big (1/1)": (
            ["gpu", "cuda=12.10", "big"],
            "195 minutes",
            False,
        ),
        "weekly shard 4 on board (1/1)": ([], "195 minutes", True),
        "weekly report": ([], "30 minutes", None),
    }
    assert jobs["weekly shard 1 (1/2)"]["variables"]["GIT_DEPTH"] == "0"
    assert jobs["weekly report"]["artifacts"]["reports"]["junit"].endswith("/report/junit.xml")


def test_buildkite_s_steps(checkout):
    checkout.configure(CONFIG)
    runners = ("--default-runner=$k=\\$v,queue=q", "--idle-runner=small")
    steps = interpolated(document(checkout, "buildkite", *runners))["steps"]
    assert [(s["agents"], s["timeout_in_minutes"], s.get("soft_fail")) for s in steps] == [
        ({"$k": "\\$v", "queue": "q"}, 360, False),
        ({"queue": "gpu", "cuda": "12.10", "big": "true"}, 360, False),
        ({"queue": "small"}, 360, True),
        ({"queue": "small"}, 30, None),
    ]
    assert steps[-1]["depends_on"] == [step["key"] for step in steps[:-1]]
    other = document(checkout, "buildkite", env={"BUILDKITE_JOB_ID": "tried again"})["steps"]
    assert not {step["key"] for step in steps} & {step["key"] for step in other}


@each_format
def test_the_entry_gives_what_is_not_typed(checkout, name):
    entry = {**WEEKLY, "select": "unit", "runtime": "cpu", "prepare": "docker info"}
    checkout.configure(CONFIG, ci={"weekly": entry})
    *shards, report = scripts(checkout, name)
    assert [selection(each) for each in (*shards, report)] == [["unit", "--runtime=cpu"]] * 3
    assert ("docker info" in shards[0], "docker info" in report) == (True, False)
    [shard, _] = scripts(checkout, name, "--tag=not slow", "unit/1", "--shards=1")
    assert selection(shard) == ["unit/1", "--tag=not slow", "--runtime=cpu"]

    checkout.configure(CONFIG, ci={"weekly": entry, "other": {}})
    text, remarks = printed_by_plan(checkout.root, "--format", name)
    assert "choose with --workflow: weekly, other" in remarks
    assert "docker info" not in text
    assert "docker info" in scripts(checkout, name, "--workflow=weekly")[0]


@each_format
def test_a_schedule_is_fresh_and_a_pull_request_runs_what_changed(checkout, name):
    checkout.configure(CONFIG, ci={"all": {**WEEKLY, "pull_request": True}})
    base = checkout.commit()
    checkout.git("update-ref", "refs/remotes/origin/main", base)
    checkout.write({"new": ""}).commit()
    pull = {"CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main", "CI_MERGE_REQUEST_DIFF_BASE_SHA": base}
    pull |= {"BUILDKITE_PULL_REQUEST": "7", "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "main"}
    blame = '--blame 3 --blame-timeout 3600s --against "$work/plan/previous"'
    parts = ("--fresh", blame, "ci history", "matrixkit notify", f"--changed={base}", "unshallow")
    for env, expected in ((SCHEDULE, [*parts[:4], parts[5]]), (pull, [*parts[4:]])):
        text = "".join(scripts(checkout, name, env=env))
        assert [part for part in parts if part in text] == expected


@each_format
def test_failed_cells_are_named_since_jobs_have_no_past_runs(checkout, tmp_path, name):
    checkout.configure(CONFIG)
    document(checkout, name, "unit/[13]", "--output", str(tmp_path / "plan"))
    assert [cell.id for cell in read_record(tmp_path / "plan").cells] == ["unit/1", "unit/3"]
    failed = ("--failed", "--from", str(tmp_path / "plan"))
    assert list(map(selection, scripts(checkout, name, *failed))) == [["unit/1", "unit/3"]] * 2
    [only] = scripts(checkout, name, "gpu", *failed)
    assert only.startswith("echo 'Nothing to run")


@each_format
def test_matrixkit_is_never_installed_by_name(checkout, tmp_path, monkeypatch, name):
    checkout.configure(CONFIG)
    text, remarks = printed_by_plan(checkout.root, "--format", name)
    assert "-m venv" not in text
    assert "jobs use the matrixkit on their PATH" in remarks
    monkeypatch.syspath_prepend(installed_from(checkout, tmp_path, GIT_ORIGIN))
    line = f"pip install 'nox-matrixkit @ git+{GIT_ORIGIN['url']}@{COMMIT}'"
    assert all(line in script for script in scripts(checkout, name))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "--output is required"),
        (["--output=plan", "--workflow=w"], "goes with a pipeline"),
        (["--format=gitlab", "--workflow=w"], "no entry 'w'"),
        (["--format=gitlab", "--shards=0"], "from 1 to 256"),
        (["--format=gitlab", "--default-runner=" + ",".join(map(str, range(50)))], "49 tags"),
        (["--format=gitlab", "--set=env.A=" + "a" * 600_000], "GitLab takes 2 MB"),
        (["--format=buildkite", "--set=env.A=" + "a" * 120_000], "the most is 120,000"),
        (["--format=buildkite", "--default-runner=a=1,a=2"], "no Buildkite agent can have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_not_work_is_refused(checkout, words, said):
    with pytest.raises(UsageError, match=said):
        printed_by_plan(checkout.configure(CONFIG).root, *words)


def test_buildkite_s_history_is_of_an_earlier_build_of_this_branch(tmp_path, monkeypatch):
    for number in (1, 2, 3, 5):
        (tmp_path / str(UUID(int=number))).mkdir()
        (tmp_path / str(UUID(int=number)) / "meta-data-h").touch()
    with Builds(tmp_path) as builds:
        builds.pull_requests.add(3)
        for name, value in {**builds.env, "BUILDKITE_BUILD_NUMBER": "4"}.items():
            monkeypatch.setenv(name, value)
        assert last_build("h", "main") == str(UUID(int=2))
        for token, said in (("api-token", "no earlier"), ("old", "401"), ("", "read_builds")):
            monkeypatch.setenv("BUILDKITE_API_TOKEN", token)
            with pytest.raises(NoHistory, match=said):
                last_build("h", "topic")


def test_a_buildkite_build_is_a_record_s_origin(tmp_path, monkeypatch):
    for name in ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "CI_PIPELINE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BUILDKITE_BUILD_ID", "b-1")
    monkeypatch.setenv("BUILDKITE_BUILD_URL", "https://ci.invalid/1")
    origin = find_origin(tmp_path)
    assert (origin.pipeline, origin.url) == ("b-1", "https://ci.invalid/1")


def test_a_file_of_timings(tmp_path):
    file = tmp_path / "timings.json"
    file.write_text(json.dumps({"a": 2, "é": 0.5}, ensure_ascii=False), "utf-16")
    assert read_timings(file) == {"a": 2, "é": 0.5}
    for text in ("", "[]", '{"a": -1}', '{"a": NaN}', '{"a": "1m"}'):
        file.write_text(text)
        with pytest.raises(UsageError, match=r"cannot read timings\.json"):
            read_timings(file)

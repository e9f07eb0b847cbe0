"""GitLab's and Buildkite's pipelines, from the plan to the report and the message."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.pipelines import Buildkite, Builds, GitLab
from support.webhooks import TOKEN, Chat

TEXT = "a $HOME ${HOME} $$ \\$HOME \\\\$HOME `id` \"b\" 'c'\n{{matrix}} $[[ inputs.a ]] :smile: é"
CELL = {"run": 'printf %s "$TEXT" > "$MATRIXKIT_ARTIFACTS/.a:*"; cat data', "runner": "$a\\$b"}


@pytest.fixture
def chat():
    with Chat() as server:
        yield server


@pytest.fixture(params=["gitlab", "buildkite"])
def system(request, checkout, chat, tmp_path):
    checkout.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
    folder = tmp_path / "ci"
    if request.param == "gitlab":
        yield GitLab(checkout, folder, chat.env)
    else:
        with Builds(folder) as builds:
            yield Buildkite(checkout, folder, chat.env, builds)


def configure(checkout, tmp_path, suites, file="matrixkit.yaml", **entry):
    # pip would take seconds in each job, so `install` links to the matrixkit under test.
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ "$2" = venv ] && exec mkdir -p "$3/bin"\nexec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    link = f'ln -s "{Path(sys.executable).with_name("matrixkit")}" "$VIRTUAL_ENV/bin"'
    entry = {"python": str(python), "install": [link, "cd /; exit 0"], **entry}
    config = {"defaults": {"host": True}, "suites": suites, "notify": [{"slack": "SLACK"}]}
    checkout.write({file: json.dumps({**config, "ci": {"weekly": entry}})}).commit()


def test_two_sundays_in_a_subfolder(system, checkout, chat, tmp_path):
    file = "$sub dir/ml.yaml"
    suites = {"-a $b": CELL, "b": {"run": "true"}, "c": {"run": "true", "tags": "slow"}}
    configure(checkout, tmp_path, suites, file, tag="not slow")
    words = ("--config", file, "--set", f"env.TEXT={TEXT}")
    first = system.run(system.plan(*words), lose="shard 2")
    assert first.cells == {"-a $b": ("failed", None), "b": ("missing", None)}, first.log
    assert list(first.statuses.values())[-3:] == [1, None, 1]
    assert "No such file" in first.report_file("junit.xml").read_text()
    assert 'href="records/shards/1/record/' in first.report_file("report.html").read_text()
    [written] = system.workspace.glob(".matrixkit/ci/*/report/records/**/.a:*")
    assert written.read_text() == TEXT
    message = chat.text("slack")
    assert "FAILED: repo, matrixkit weekly" in message
    assert "https://ci.invalid/1" in message
    assert TOKEN not in first.log
    assert checkout.git("-C", system.workspace, "status", "--porcelain") == ""
    if isinstance(system, Buildkite):
        annotation = (first.folder / "annotation").read_text()
        assert annotation.startswith("error\n")
        assert "No such file" in annotation

    # Only the CI system remembers the first Sunday.
    shutil.rmtree(system.workspace / "$sub dir/.matrixkit")
    checkout.write({"$sub dir/data": ""})
    configure(checkout, tmp_path, {"-a $b": CELL}, file, notify=False)
    (tmp_path / "timings.json").write_text('{"-a $b": 5}')
    second = system.run(system.plan(*words, "--timings", str(tmp_path / "timings.json")))
    assert (second.cells, second.verdict) == ({"-a $b": ("passed", "fixed")}, 0), second.log

    # The shard is tried again and dies, and its first record is still about.
    system.fail(second, "shard 1")
    assert system.run(second, only="report").verdict == 3
    assert "The records are green, but a job that was to write one failed" in second.log


def test_a_report_job_that_plans_other_cells_has_no_verdict(system, checkout, chat, tmp_path):
    configure(checkout, tmp_path, {"a": {"discover": {"root": "a", "files": "*.sh"}}})
    checkout.write({"a/1.sh": "true"}).commit()
    checkout.write({"a/2.sh": "true"})
    pipeline = system.run(system.plan(), lose="shard")
    assert pipeline.verdict == 2
    assert "this job selects other cells" in pipeline.log
    assert "NO VERDICT" in (message := chat.text("slack"))
    assert "https://ci.invalid/1" in message


def test_jobs_without_matrixkit_say_what_to_do(system, checkout, chat, tmp_path):
    configure(checkout, tmp_path, {"a": {"run": "true"}}, install="exit 0")
    system.env["PATH"] = "/usr/bin:/bin"
    pipeline = system.run(system.plan())
    assert list(pipeline.statuses.values())[-2:] == [2, 2]
    assert pipeline.log.count("Install it on the runner, or set install") == 2
    assert "NO VERDICT" in chat.text("slack")


def test_an_empty_selection_passes(system, checkout, tmp_path):
    configure(checkout, tmp_path, {"a": {"run": "false"}})
    checkout.write({"pipeline.yml": ""})
    pipeline = system.run(system.plan("--changed", "HEAD"))
    assert pipeline.statuses == {"weekly report": 0}

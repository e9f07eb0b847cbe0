"""With a registry, each pipeline builds its snapshots once, in a job before the shards."""

import pytest
import yaml
from support.github import Artifacts, GitHub
from support.pipelines import gitlab_jobs, printed_by_plan

from matrixkit.ci.files import workflow_files
from matrixkit.plan.project import load_project

SUITES = {
    "a": {"image": "a", "setup": {"run": "x", "secrets": "INDEX_KEY"}, "secrets": "B", "run": "x"}
}
ENTRY = {"install": "true", "prepare": "docker login ghcr.io", "secrets": "GITHUB_TOKEN"}


def github_jobs(checkout, registry, **entry):
    entries = {"w": {**ENTRY, **entry}}
    checkout.configure(registry=registry, include="more/*.yaml", suites=SUITES, ci=entries)
    checkout.write({"more/b.yaml": "suites: {b: {run: x}}"})
    [file] = workflow_files(load_project(checkout.root / "matrixkit.yaml"))
    file.update()
    return yaml.safe_load(file.wanted)["jobs"]


def test_what_each_github_job_may_do(checkout):
    jobs = github_jobs(checkout, "ghcr.io/acme/s", schedule="0 16 * * 6", pull_request=True)
    allowed = {name: job["permissions"].get("packages") for name, job in jobs.items()}
    assert allowed == {"plan": None, "prepare": "write", "shards": "read", "report": None}
    steps = {step["name"]: step for step in jobs["prepare"]["steps"]}
    assert steps["Prepare"]["run"].strip() == "docker login ghcr.io"
    secrets = [
        name for name in steps["Build and push the snapshots"]["env"] if "MATRIX" not in name
    ]
    assert secrets == ["INDEX_KEY"]
    assert "hashFiles('matrixkit.yaml', 'matrixkit.lock', 'more/*.yaml')" in str(jobs["shards"])

    assert "prepare" not in github_jobs(checkout, "ghcr.io/acme/s", pull_request=True)
    assert "prepare" not in github_jobs(checkout, "", schedule="0 16 * * 6")
    assert "packages" not in str(github_jobs(checkout, "registry.invalid/s", push=True))


def test_github_s_shards_outlive_a_failed_prepare_job_and_share_its_id(checkout, tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\nexec mkdir -p "$3/bin"\n')
    # It only says how it was called, except that it plans one shard and cannot push.
    (tmp_path / "matrixkit").write_text(
        '#!/bin/sh\necho "matrixkit $*" >&2; mkdir -p "$RUNNER_TEMP/matrixkit/plan"\n'
        """[ "$2" != plan ] || echo '[{"number": 1}]'; [ "$1" != prepare ]\n"""
    )
    for name in ("python", "matrixkit"):
        (tmp_path / name).chmod(0o755)
    entry = {"python": f"{tmp_path}/python", "install": f'cp {tmp_path}/matrixkit "$programs"'}
    entry |= {"prepare": "true", "schedule": "0 16 * * 6", "pull_request": True}
    jobs = github_jobs(checkout, "registry.invalid/s", **entry)
    assert (jobs["prepare"]["continue-on-error"], jobs["report"]["needs"]) == (
        True,
        ["plan", "shards"],
    )
    commit = checkout.commit()
    with Artifacts() as artifacts:
        github = GitHub(checkout, tmp_path / "jobs", artifacts, {})
        weekly = github.run("w", "schedule")
        pull = github.run("w", "pull_request", {"pull_request": {"base": {"sha": commit}}})
    [prepare], [shard] = weekly.jobs["prepare"], weekly.jobs["shards"]
    assert prepare.result == "failure"
    assert f"matrixkit prepare --push --no-models --fresh-once {weekly.id}\n" in prepare.log
    assert f"--fresh-once {weekly.id}\n" in shard.log
    assert (pull.jobs["prepare"], len(pull.jobs["shards"])) == ([], 1)
    assert "--fresh" not in pull.log


@pytest.fixture
def printed(checkout):
    checkout.configure(registry="registry.invalid/s", suites=SUITES, ci={"w": ENTRY}).commit()

    def document(system, **env):
        return yaml.safe_load(printed_by_plan(checkout.root, "--format", system, env=env)[0])

    return document


def fresh_line(script):
    [line] = [line for line in script.splitlines() if "--fresh" in line]
    return line


def test_gitlab(printed):
    document = printed("gitlab", CI_PIPELINE_SOURCE="schedule", CI_JOB_ID="1")
    prepare, shard, _ = gitlab_jobs(document).values()
    assert (document["stages"], prepare["allow_failure"]) == (["prepare", "test", "report"], True)
    assert "docker login" in prepare["script"][0]
    assert fresh_line(prepare["script"][0]) == fresh_line(shard["script"][0])
    next_week = printed("gitlab", CI_PIPELINE_SOURCE="schedule", CI_JOB_ID="2")
    assert fresh_line(next_week["w prepare"]["script"][0]) != fresh_line(shard["script"][0])
    assert "--push" not in str(printed("gitlab", CI_PIPELINE_SOURCE="merge_request_event"))


def test_buildkite(printed):
    prepare, shard, report = printed("buildkite", BUILDKITE_SOURCE="schedule")["steps"]
    assert (shard["depends_on"], report["depends_on"]) == ([prepare["key"]], [shard["key"]])
    assert (prepare["soft_fail"], shard["allow_dependency_failure"]) == (True, True)
    assert "matrixkit prepare --push" in prepare["command"]
    assert fresh_line(prepare["command"]) == fresh_line(shard["command"])
    assert "--push" not in str(printed("buildkite", BUILDKITE_PULL_REQUEST="7"))

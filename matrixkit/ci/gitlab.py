"""A child pipeline for GitLab.

History travels in the cache, since the API offers only the artifacts of green pipelines. Runners
need not share a cache, and all shards must split the cells by the same durations. So a small first
job, on the report's runner, hands it to the others as an artifact.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from matrixkit.ci.child import Event, History, Parent
from matrixkit.ci.child_writer import (
    CI_FOLDER,
    NOTHING_TO_RUN,
    PREVIOUS_ARCHIVE,
    REPORT_MINUTES,
    TOO_LARGE_FIX,
    ChildWriter,
)
from matrixkit.ci.common_scripts import script
from matrixkit.ci.jobs import Job
from matrixkit.ci.yaml_text import Quoted, YamlMap
from matrixkit.config.ci import OVERHEAD_MINUTES
from matrixkit.model.errors import UsageError

_EVENTS = {
    "schedule": Event.SCHEDULE,
    "push": Event.PUSH,
    "merge_request_event": Event.PULL_REQUEST,
    "external_pull_request_event": Event.PULL_REQUEST,
}
_MAX_TAGS = 49
_MAX_BYTES = 2 << 20


class GitLabWriter(ChildWriter):
    PROJECT_VARIABLE = "CI_PROJECT_PATH"
    LINK_VARIABLE = "CI_PIPELINE_URL"
    # By default, a server takes 100 MB of artifacts from one job.
    MAX_COPIED_MB = 80

    @staticmethod
    def parent() -> Parent:
        get = os.environ.get
        # In the child, the source is always `parent_pipeline`.
        event = _EVENTS.get(get("CI_PIPELINE_SOURCE", ""), Event.OTHER)
        target = get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
        target = target or get("CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME")
        return Parent(
            job_id=get("CI_JOB_ID", ""),
            event=Event.PULL_REQUEST if target else event,
            branch=target or get("CI_COMMIT_REF_NAME", ""),
            base=get("CI_MERGE_REQUEST_DIFF_BASE_SHA") or None,
        )

    def text(self) -> str:
        text = super().text()
        if len(text) > _MAX_BYTES:
            size = f"{len(text) / (1 << 20):.1f} MB"
            raise UsageError(f"the pipeline has {size}, and GitLab takes 2 MB", TOO_LARGE_FIX)
        return text

    def document(self) -> YamlMap:
        pipeline = self.pipeline
        jobs = {self.shard_name(job): self._shard(job) for job in pipeline.jobs}
        if pipeline.prepares:
            jobs = {self.prepare_name: self._prepare(), **jobs}
        if jobs and pipeline.history:
            jobs = {"history": self._history(pipeline.history), **jobs}
        jobs[self.report_name] = self._report() if jobs else self._nothing_to_run()
        return {
            # Without a rule, the child of a merge request's pipeline would have no jobs.
            "workflow": {"rules": [{"when": "always"}]},
            "stages": list(dict.fromkeys(job["stage"] for job in jobs.values())),
            "default": self._defaults(),
            **jobs,
        }

    def _defaults(self) -> YamlMap:
        is_replaced_by_a_push = self.pipeline.event in (Event.PUSH, Event.PULL_REQUEST)
        defaults: YamlMap = {
            "interruptible": self.pipeline.workflow.cancel and is_replaced_by_a_push
        }
        # A child inherits no image, and this one is known to run matrixkit.
        if image := os.environ.get("CI_JOB_IMAGE"):
            defaults["image"] = Quoted(image)
        return defaults

    def _history(self, history: History) -> YamlMap:
        archive = f"{self.folder}/{PREVIOUS_ARCHIVE}"
        moving = script(
            f"mkdir -p {self.folder}",
            f"mv {_cached(history.name)} {archive} 2> /dev/null || echo 'There is no history yet.'",
        )
        return {
            **_job(
                "history", self.pipeline.report_runner, REPORT_MINUTES, {"GIT_STRATEGY": "none"}
            ),
            "allow_failure": True,
            "cache": _cache(history, policy="pull"),
            "script": [moving],
            "artifacts": {"paths": [archive]},
        }

    def _prepare(self) -> YamlMap:
        pipeline = self.pipeline
        minutes = pipeline.workflow.prepare_job_minutes
        checkout = self._checkout(all_commits=pipeline.has_base)
        return {
            **_job("prepare", pipeline.report_runner, minutes, checkout),
            "allow_failure": True,
            "script": [self.prepare_script()],
        }

    def _shard(self, job: Job) -> YamlMap:
        pipeline = self.pipeline
        folder = f"{self.folder}/shards/{job.number}"
        checkout = self._checkout(all_commits=pipeline.shards_need_all_commits)
        return {
            **_job("test", job.runs_on, pipeline.minutes + OVERHEAD_MINUTES, checkout),
            "allow_failure": not job.decisive,
            "script": [self.shard_script(job)],
            # A job's token cannot ask how another job ended.
            "after_script": [f'mkdir -p {folder} && echo "$CI_JOB_STATUS" > {folder}/status'],
            "artifacts": {"when": "always", "paths": [f"{folder}/record", f"{folder}/status"]},
        }

    def _report(self) -> YamlMap:
        pipeline = self.pipeline
        checkout = self._checkout(all_commits=pipeline.has_base)
        # By its stage it gets every shard's artifacts. `needs` could name only 50 jobs.
        job = _job("report", pipeline.report_runner, REPORT_MINUTES, checkout)
        job["when"] = "always"
        if pipeline.history and pipeline.history.is_written:
            # It pulls too, so that a job that breaks puts back what there was.
            job["cache"] = _cache(pipeline.history, policy="pull-push", when="always")
        job["script"] = [self.report_script()]
        job["artifacts"] = {
            "name": "matrixkit-report",
            "when": "always",
            "paths": [f"{self.folder}/report"],
            "reports": {"junit": f"{self.folder}/report/junit.xml"},
        }
        return job

    def _nothing_to_run(self) -> YamlMap:
        job = _job("report", self.pipeline.report_runner, REPORT_MINUTES, {"GIT_STRATEGY": "none"})
        return {**job, "script": [NOTHING_TO_RUN]}

    def _checkout(self, *, all_commits: bool) -> YamlMap:
        submodules = "recursive" if self.pipeline.workflow.submodules else "none"
        return {"GIT_SUBMODULE_STRATEGY": submodules, **({"GIT_DEPTH": "0"} if all_commits else {})}

    def fetch_history(self) -> list[str]:
        return ["# The history job has left this."] if self.pipeline.history else []

    def save_history(self, name: str) -> str:
        return f'mv "$work/{name}.tar.gz" "$top/{_cached(name)}"'

    def fetch_shards(self) -> list[str]:
        return []

    def has_failed_shard(self) -> str:
        return """grep -sqxE 'failed|canceled' "$work/run/shards/$each/status\""""


def _cached(name: str) -> str:
    return f"{CI_FOLDER}/{name}.tar.gz"


def _cache(history: History, **options: str) -> YamlMap:
    return {"key": history.name, "paths": [_cached(history.name)], **options}


def _job(stage: str, labels: Sequence[str], minutes: int, variables: YamlMap) -> YamlMap:
    if len(labels) > _MAX_TAGS:
        raise UsageError(
            f"a runner has {len(labels)} labels, and GitLab takes {_MAX_TAGS} tags", "use fewer"
        )
    variables = dict(variables)
    tags = []
    for number, label in enumerate(filter(None, labels), 1):
        # GitLab expands `$A` and `%A%` in a tag, and has no escape. But it expands only once.
        if re.search(r"[$%]", label):
            variables[f"MATRIXKIT_TAG_{number}"] = {"value": Quoted(label), "expand": False}
            label = f"$MATRIXKIT_TAG_{number}"
        tags.append(Quoted(label))
    return {
        "stage": stage,
        **({"tags": tags} if tags else {}),
        "timeout": f"{minutes} minutes",
        "variables": variables,
    }

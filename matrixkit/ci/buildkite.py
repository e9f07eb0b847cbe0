"""The steps to upload to Buildkite.

A record travels as one archive. A job may upload only 5,000 files, each by a request of its own,
and a link among them would be replaced by what it points to.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from matrixkit.ci.buildkite_history import NoHistory, last_build
from matrixkit.ci.child import Event, Parent
from matrixkit.ci.child_writer import (
    NOTHING_TO_RUN,
    PREVIOUS_ARCHIVE,
    REPORT_MINUTES,
    TOO_LARGE_FIX,
    ChildWriter,
)
from matrixkit.ci.jobs import Job
from matrixkit.ci.yaml_text import Quoted, YamlMap
from matrixkit.config.ci import OVERHEAD_MINUTES
from matrixkit.model.errors import UsageError

_EVENTS = {"schedule": Event.SCHEDULE, "webhook": Event.PUSH}
# A command reaches the job in one variable, and Linux allows 128 KiB for that.
_MAX_COMMAND_BYTES = 120_000
# The page beside the records that it links to.
_WITH_RECORDS = "matrixkit-report.tar.gz"
_REPORTS = ("report.html", "report.json", "junit.xml", _WITH_RECORDS)


class BuildkiteWriter(ChildWriter):
    PROJECT_VARIABLE = "BUILDKITE_PIPELINE_SLUG"
    LINK_VARIABLE = "BUILDKITE_BUILD_URL"
    MAX_COPIED_MB = 200

    @staticmethod
    def parent() -> Parent:
        get = os.environ.get
        job_id = get("BUILDKITE_JOB_ID", "")
        if get("BUILDKITE_PULL_REQUEST", "false") in ("", "false"):
            event = _EVENTS.get(get("BUILDKITE_SOURCE", ""), Event.OTHER)
            return Parent(job_id, event, get("BUILDKITE_BRANCH", ""), base=None)
        target = get("BUILDKITE_PULL_REQUEST_BASE_BRANCH", "")
        return Parent(job_id, Event.PULL_REQUEST, target, f"origin/{target}" if target else None)

    def document(self) -> YamlMap:
        steps = [self._shard(job) for job in self.pipeline.jobs]
        if self.pipeline.prepares:
            waiting = {"depends_on": [self._key("prepare")], "allow_dependency_failure": True}
            steps = [self._prepare(), *({**step, **waiting} for step in steps)]
        steps.append(self._report() if steps else self._nothing_to_run())
        return {"steps": _escaped(steps)}

    def _key(self, name: object) -> str:
        """No two steps of a build may have the same key, whichever job uploaded them."""
        return f"matrixkit-{self.pipeline.id}-{name}"

    def _step(self, label: str, key: object, labels: Sequence[str], minutes: int) -> YamlMap:
        step: YamlMap = {"label": label, "key": self._key(key), "timeout_in_minutes": minutes}
        if agents := self._agents(labels):
            step["agents"] = agents
        if not self.pipeline.workflow.submodules:
            step["checkout"] = {"submodules": False}
        return step

    def _agents(self, labels: Sequence[str]) -> YamlMap:
        """A step has one queue, so each further bare label asks for a tag that is `true`."""
        labels = list(filter(None, labels))
        has_queue = any(label.startswith("queue=") for label in labels)
        agents: YamlMap = {}
        for label in labels:
            key, equals, value = label.partition("=")
            if not equals and has_queue:
                value = "true"
                self.warn(f"a step has one queue, so {label!r} asks for the tag {label}=true")
            elif not equals:
                key, value, has_queue = "queue", label, True
            if not key or agents.setdefault(Quoted(key), Quoted(value)) != value:
                raise UsageError(
                    f"no Buildkite agent can have the labels {', '.join(labels)}",
                    "write a queue's name and key=value tags, with each key once",
                )
        return agents

    def _prepare(self) -> YamlMap:
        minutes = self.pipeline.workflow.prepare_job_minutes
        return {
            **self._step(self.prepare_name, "prepare", self.pipeline.report_runner, minutes),
            "soft_fail": True,
            "command": self._in_bash(self.prepare_script()),
        }

    def _shard(self, job: Job) -> YamlMap:
        minutes = self.pipeline.minutes + OVERHEAD_MINUTES
        return {
            **self._step(self.shard_name(job), job.number, job.runs_on, minutes),
            "soft_fail": not job.decisive,
            "command": self._in_bash(self.shard_script(job)),
            "artifact_paths": [f"{self.folder}/shard-{job.number}.tar.gz"],
        }

    def _report(self) -> YamlMap:
        return {
            **self._report_step(),
            "depends_on": [self._key(job.number) for job in self.pipeline.jobs],
            "allow_dependency_failure": True,
            "command": self._in_bash(self.report_script()),
            "artifact_paths": [f"{self.folder}/report/{name}" for name in _REPORTS],
        }

    def _nothing_to_run(self) -> YamlMap:
        return {**self._report_step(), "command": NOTHING_TO_RUN}

    def _report_step(self) -> YamlMap:
        return self._step(self.report_name, "report", self.pipeline.report_runner, REPORT_MINUTES)

    def _in_bash(self, script: str) -> str:
        """An agent's own shell may be sh, as it is on Kubernetes."""
        if (size := len(script.encode(errors="replace"))) > _MAX_COMMAND_BYTES:
            raise UsageError(
                f"a step's command has {size:,} bytes, and the most is {_MAX_COMMAND_BYTES:,}",
                TOO_LARGE_FIX,
            )
        end = f"END_{self.pipeline.id}"
        # Nothing arrives before the command starts, so all that is there is stale.
        return f"rm -rf {self.folder}\nexec bash /dev/fd/3 3<<'{end}'\n{script}{end}\n"

    @cached_property
    def _last_build(self) -> str | None:
        """Looked up once and here, so that all shards split the cells by the same durations."""
        if history := self.pipeline.history:
            try:
                return last_build(history.name, self.parent().branch)
            except NoHistory as why:
                self.warn(f"no history: {why}")
        return None

    def fetch_history(self) -> list[str]:
        if not (self.pipeline.history and self._last_build):
            return []
        name = f"{self.pipeline.history.name}.tar.gz"
        return [
            f'buildkite-agent artifact download {name} "$work" --build {self._last_build} &&',
            f'  mv "$work/{name}" "$work/{PREVIOUS_ARCHIVE}" || echo \'There is no history.\'',
        ]

    def save_history(self, name: str) -> str:
        upload = f'(cd "$work" && buildkite-agent artifact upload {name}.tar.gz)'
        return f"{upload} &&\n  buildkite-agent meta-data set {name} true"

    def pack_record(self, job: Job) -> list[str]:
        return [f'tar -czf "$work/shard-{job.number}.tar.gz" -C "$work" shards/{job.number}']

    def fetch_shards(self) -> list[str]:
        return [
            f"buildkite-agent artifact download '{self.folder}/shard-*.tar.gz' \"$top\" || true",
            'for each in "$work"/shard-*.tar.gz; do',
            '  [ ! -f "$each" ] || tar -xzf "$each" -C "$work" || true',
            "done",
        ]

    def has_failed_shard(self) -> str:
        outcome = f'buildkite-agent step get outcome --step "{self._key("$each")}"'
        return f"[[ $({outcome}) =~ failed|errored ]]"

    def publish_report(self) -> list[str]:
        markdown = f'{self.common.matrixkit("report")} "${{runs[@]}}" --format markdown'
        return [
            f'(cd "$work/report" && tar -czf {_WITH_RECORDS} report.html records) || true',
            'if [ "$status" = 0 ]; then style=success; else style=error; fi',
            f"{markdown} |",
            f'  {self._annotate} --style "$style" || true',
        ]

    def publish_no_verdict(self) -> list[str]:
        return [f"{self._annotate} --style error 'NO VERDICT: see the log of the report job.'"]

    @property
    def _annotate(self) -> str:
        return f"buildkite-agent annotate --context {self._key('report')}"


def _escaped(value: Any) -> Any:
    """Undo what `pipeline upload` will do to every key and value."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    if not isinstance(value, str):
        return value
    # It keeps `\\`, and makes `$` of both `$$` and `\$`. So a lone backslash before a dollar sign
    # can only be written as the default of a variable that is unset.
    escapes = {"\\\\": "\\\\", "\\$": "${MATRIXKIT_UNSET:-\\}$$", "$": "$$"}
    return type(value)(re.sub(r"\\\\|\\\$|\$", lambda found: escapes[found[0]], value))

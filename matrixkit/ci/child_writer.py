"""The scripts of a child pipeline's jobs. A subclass adds what one CI system does its own way."""

from __future__ import annotations

import base64
import gzip
import json
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from matrixkit.ci.child import ChildPipeline, Event, Parent
from matrixkit.ci.common_scripts import (
    JOB_FAILED,
    PREVIOUS,
    RUNS,
    USE_TIMINGS,
    WRITE_HISTORY,
    CommonScripts,
    script,
)
from matrixkit.ci.jobs import Job
from matrixkit.ci.yaml_text import YamlMap, as_yaml
from matrixkit.config.ci import OVERHEAD_MINUTES
from matrixkit.model.cell import NO_RUNNER
from matrixkit.source.listing import STATE_FOLDER

# Artifacts must be in the checkout. Nothing in the state folder counts as source.
CI_FOLDER = f"{STATE_FOLDER}/ci"
PREVIOUS_ARCHIVE = "previous.tar.gz"
REPORT_MINUTES = 2 * OVERHEAD_MINUTES
NOTHING_TO_RUN = "echo 'Nothing to run: the selection holds no cell.'"
TOO_LARGE_FIX = "select fewer cells or shards, or leave out --timings or --failed"
_NOT_INSTALLED = (
    "matrixkit is not on the PATH of this job. Install it on the runner, or set install in the"
    " entry under ci, as in: install: pip install ./tools/matrixkit"
)
_IS_SHALLOW = '[ "$(git rev-parse --is-shallow-repository)" = true ]'
_FETCH_ALL_COMMITS = f"if {_IS_SHALLOW}; then git fetch -q --unshallow origin || true; fi"
_MAX_NAME = 100


class ChildWriter(ABC):
    # The variables that hold the project's name and the pipeline's page.
    PROJECT_VARIABLE: ClassVar[str]
    LINK_VARIABLE: ClassVar[str]
    # Past this size, the report's copy of the records leaves out the cells' artifacts.
    MAX_COPIED_MB: ClassVar[int]

    def __init__(self, pipeline: ChildPipeline, warn: Callable[[str], None]) -> None:
        self.pipeline = pipeline
        self.warn = warn
        # `$work`, from the top of the checkout.
        self.folder = f"{CI_FOLDER}/{pipeline.id}"
        self.common = CommonScripts(pipeline.workflow, pipeline.location.config)

    @staticmethod
    @abstractmethod
    def parent() -> Parent:
        """Read the variables of the job that this command runs in, if any."""

    @abstractmethod
    def document(self) -> YamlMap: ...

    @abstractmethod
    def fetch_history(self) -> list[str]:
        """Return the lines that put the last run's archive in `$work`, if there is one."""

    @abstractmethod
    def save_history(self, name: str) -> str:
        """Return the command that keeps `$work/NAME.tar.gz` for the next run."""

    @abstractmethod
    def fetch_shards(self) -> list[str]:
        """Return the lines that put in `$work/shards` the records that have arrived."""

    @abstractmethod
    def has_failed_shard(self) -> str:
        """Return the condition that the job of the shard with the number `$each` failed."""

    def pack_record(self, job: Job) -> list[str]:
        return []

    def publish_report(self) -> list[str]:
        return []

    def publish_no_verdict(self) -> list[str]:
        return []

    def text(self) -> str:
        # In ASCII, it is the same in any locale, and no character is taken for a line break.
        return as_yaml(self.document(), allow_unicode=False)

    @property
    def report_name(self) -> str:
        return f"{self.pipeline.name[:_MAX_NAME]} report"

    @property
    def prepare_name(self) -> str:
        return f"{self.pipeline.name[:_MAX_NAME]} prepare"

    def shard_name(self, job: Job) -> str:
        """Only characters that neither system expands, as it does variables and `:emoji:`."""
        runner = re.sub(r"[^\w ,.=+-]", "_", job.runner)[:_MAX_NAME]
        on_runner = "" if job.runner == NO_RUNNER else f" on {runner}"
        return f"{self.pipeline.name[:_MAX_NAME]} shard {job.number}{on_runner} ({job.shard})"

    def prepare_script(self) -> str:
        pipeline, common = self.pipeline, self.common
        return script(
            "# Build the snapshots once. If this fails, each shard builds its own.",
            *self._start([common.matrixkit("clean")], stale=[]),
            _FETCH_ALL_COMMITS if pipeline.has_base else "",
            *_in_subshell(pipeline.workflow.prepare),
            f"options=({shlex.join(pipeline.selection)})",
            self._fresh(),
            common.push(),
        )

    def _fresh(self) -> str:
        pipeline = self.pipeline
        if pipeline.event is not Event.SCHEDULE:
            return ""
        option = f"--fresh-once {pipeline.id}" if pipeline.prepares else "--fresh"
        return f"options+=({option})"

    def shard_script(self, job: Job) -> str:
        pipeline, common = self.pipeline, self.common
        record = f'"$work/shards/{job.number}/record"'
        on_exit = [
            f"if [ -d {record} ]; then",
            *_indented([*self.pack_record(job), common.matrixkit("clean")]),
            "fi",
        ]
        runner = shlex.quote(f"--runner={job.runner}")
        run = f"{common.matrixkit('run')} {runner} --shard {job.shard} --output {record}"
        return script(
            f"# Run shard {job.shard}",
            *self._start(on_exit, stale=[f"shards/{job.number}"]),
            _FETCH_ALL_COMMITS if pipeline.shards_need_all_commits else "",
            *_in_subshell(pipeline.workflow.prepare),
            f"options=({shlex.join(pipeline.selection)})",
            *self._timings(),
            self._fresh(),
            common.blame() if pipeline.blames else "",
            "# This limit comes before the job's, so that what has finished is still uploaded.",
            f"limit=(timeout --foreground --kill-after=5m {pipeline.minutes}m)",
            '"${limit[@]}" true 2> /dev/null || limit=()',
            f'"${{limit[@]}}" {run} "${{options[@]}}"',
        )

    def report_script(self) -> str:
        pipeline, common = self.pipeline, self.common
        on_exit = ['if [ -z "$has_result" ]; then', *self._say_no_verdict(), "fi"]
        plan = f'{common.matrixkit("ci plan")} -q --output "$work/run/plan"'
        decisive = " ".join(str(job.number) for job in pipeline.jobs if job.decisive)
        return script(
            "# Report on all shards",
            "has_result=",
            *self._start(on_exit, stale=["run", "report", "history"]),
            _FETCH_ALL_COMMITS if pipeline.has_base else "",
            'mkdir -p "$work/shards" "$work/run" "$work/report"',
            *self.fetch_shards(),
            'mv "$work/shards" "$work/run"',
            "# Beside this record of the cells that are owed, a lost shard shows as missing.",
            f"options=({shlex.join(pipeline.selection)})",
            f'{plan} --expect {pipeline.expected} "${{options[@]}}" > /dev/null',
            *RUNS,
            *common.verdict(),
            f"for each in {decisive}; do",
            f'  if [ "$status" = 0 ] && {self.has_failed_shard()}; then',
            f"    echo {shlex.quote(JOB_FAILED)} >&2",
            "    exit 3",
            "  fi",
            "done",
            *common.documents(self.MAX_COPIED_MB),
            '[ -s "$work/report/report.json" ] || exit 3',
            "has_result=true",
            *self.publish_report(),
            *self._keep_history(),
            *self._notify(),
            'exit "$status"',
        )

    def _start(self, on_exit: Sequence[str], stale: Sequence[str]) -> list[str]:
        """Get ready to call matrixkit. `stale` is what an earlier try of the job may have left."""
        pipeline = self.pipeline
        folder = pipeline.location.folder
        others = f"{CI_FOLDER} -mindepth 1 -maxdepth 1 -type d ! -name {pipeline.id}"
        return [
            "set -eo pipefail",
            f'top=$PWD work="$PWD/{self.folder}"',
            "finish() {",
            "  set +e",
            *_indented(on_exit),
            '  rm -rf "$work/venv"',
            "}",
            "trap finish EXIT",
            "trap 'exit 143' TERM",
            "# Runners use their folders again.",
            'mkdir -p "$work"',
            f"find {others} -exec rm -rf {{}} +",
            "rm -rf " + " ".join(f'"$work/{name}"' for name in ("venv", "plan", *stale)),
            f"echo '*' > {CI_FOLDER}/.gitignore",
            f"cd {shlex.quote(f'./{folder}')}" if folder != "." else "",
            *self._install(),
            *self._unpack_history(),
        ]

    def _install(self) -> list[str]:
        lines = []
        if commands := self.pipeline.install:
            venv = self.common.make_venv('"$work/venv"')
            use_venv = 'PATH="$work/venv/bin:$PATH"'
            lines = [*_in_subshell([*venv, use_venv, *commands]), use_venv]
        return [
            *lines,
            "if ! command -v matrixkit > /dev/null; then",
            f"  echo {shlex.quote(_NOT_INSTALLED)} >&2",
            "  exit 2",
            "fi",
        ]

    def _unpack_history(self) -> list[str]:
        if not (fetching := self.fetch_history()):
            return []
        archive = f'"$work/{PREVIOUS_ARCHIVE}"'
        return [
            *fetching,
            f"if [ -f {archive} ]; then",
            f"  mkdir -p {PREVIOUS}",
            "  # Or one bad archive would stop every later run.",
            f"  tar -xzf {archive} -C {PREVIOUS} &&",
            f"    {{ matrixkit report {PREVIOUS} --format json > /dev/null || [ $? != 2 ]; }} ||",
            f"    rm -rf {PREVIOUS}",
            "fi",
        ]

    def _timings(self) -> list[str]:
        if self.pipeline.timings is None:
            return [USE_TIMINGS] if self.pipeline.history else []
        packed = gzip.compress(json.dumps(self.pipeline.timings).encode(), mtime=0)
        file = '"$work/timings.json"'
        return [
            f"echo {base64.b64encode(packed).decode()} | base64 -d | gunzip > {file}",
            f"options+=(--timings {file})",
        ]

    def _keep_history(self) -> list[str]:
        history = self.pipeline.history
        if not (history and history.is_written):
            return []
        return [
            f"{WRITE_HISTORY} &&",
            f'  tar -czf "$work/{history.name}.tar.gz" -C "$work/history" . &&',
            f"  {self.save_history(history.name)} ||",
            "  echo 'These results could not be kept for the next run.' >&2",
        ]

    def _notify(self) -> list[str]:
        if not self.pipeline.webhooks:
            return []
        title = f'"${self.PROJECT_VARIABLE}, matrixkit {self.pipeline.name}"'
        notify = f'{self.common.matrixkit("notify")} "${{runs[@]}}" --title {title}'
        return [f'{notify} || [ "$status" != 0 ] || status=3']

    def _say_no_verdict(self) -> list[str]:
        lines = ["echo 'NO VERDICT: this job broke before it had a result.' >&2"]
        lines += self.publish_no_verdict()
        if webhooks := self.pipeline.webhooks:
            lines.append(self.common.notify_fallback(webhooks, f"{{{self.LINK_VARIABLE}}}"))
        return _indented(lines)


def _indented(commands: Sequence[str]) -> list[str]:
    """Indent only the first line of each, as the others may be a here-document."""
    return [f"  {command}" for command in commands]


def _in_subshell(commands: Sequence[str]) -> list[str]:
    """An `exit 0`, `cd` or `trap` among the user's commands must not reach the rest of the job."""
    return ["(", *commands, ")"] if commands else []

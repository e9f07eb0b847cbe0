"""The lines of bash that the jobs of every CI system share. They keep their files in `$work`."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from matrixkit.config.ci import Workflow
from matrixkit.config.notify import Webhook

# The last run's results. The folder is absent if there are none.
PREVIOUS = '"$work/plan/previous"'
HAS_PREVIOUS = f"[ -d {PREVIOUS} ]"
USE_TIMINGS = f"if {HAS_PREVIOUS}; then options+=(--timings {PREVIOUS}); fi"
RUNS = (
    # Naming the plan's record makes its absence an error.
    'runs=("$work/run/plan" "$work/run")',
    f"if {HAS_PREVIOUS}; then runs+=(--against {PREVIOUS}); fi",
)
WRITE_HISTORY = 'matrixkit ci history "${runs[@]}" --output "$work/history"'
JOB_FAILED = "The records are green, but a job that was to write one failed."
# Past this size, the cells' artifacts are kept only with their shards.
_MAX_COPIED_MB = 200
# As it stands in last_resort.py.
_GITHUB_LINK = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}"


def script(*lines: str) -> str:
    return "".join(f"{line.rstrip()}\n" for line in lines if line)


@dataclass(frozen=True)
class CommonScripts:
    workflow: Workflow
    # None if matrixkit finds it unaided.
    config: str | None

    def matrixkit(self, command: str) -> str:
        config = f" --config {shlex.quote(self.config)}" if self.config else ""
        return f"matrixkit {command}{config}"

    def make_venv(self, folder: str) -> list[str]:
        return [
            f"{shlex.quote(self.workflow.python)} -m venv {folder}",
            f"export VIRTUAL_ENV={folder}",
        ]

    def blame(self, *conditions: str) -> str:
        """Add the options for blame, on a run that has history and meets the conditions."""
        workflow = self.workflow
        if not workflow.blame:
            return ""
        limit = f"--blame-timeout {math.ceil(workflow.blame_timeout)}s"
        options = f"--blame {workflow.blame} {limit} --against {PREVIOUS}"
        return f"if {' && '.join([HAS_PREVIOUS, *conditions])}; then\n  options+=({options})\nfi"

    def push(self) -> str:
        """The prepare job's command. No shard could use the models that it fetched."""
        return f'{self.matrixkit("prepare --push --no-models")} "${{options[@]}}"'

    def verdict(self) -> list[str]:
        """Print the report, and keep its exit status in `$status`."""
        return ["status=0", f'{self.matrixkit("report")} "${{runs[@]}}" --format text || status=$?']

    def documents(self, max_copied_mb: int = _MAX_COPIED_MB) -> list[str]:
        """Write the reports. The page gets a copy of the records, so that its links work."""
        report = self.matrixkit("report")
        return [
            "for each in json:report.json junit:junit.xml; do",
            f'  {report} "${{runs[@]}}" --format "${{each%:*}}" \\',
            '    > "$work/report/${each#*:}" || true',
            "done",
            'copy="$work/report/records"',
            'cp -al "$work/run" "$copy" || true',
            f'if [ "$(du -sm "$work/run" | cut -f1)" -gt {max_copied_mb} ]; then',
            """  find "$copy" -name 'attempt-*-artifacts' -prune -exec rm -rf {} + || true""",
            "fi",
            f'{report} "$copy/plan" "$copy" "${{runs[@]:2}}" --format html \\',
            '  -o "$work/report/report.html" || true',
        ]

    def notify_fallback(self, webhooks: Sequence[Webhook], link: str = _GITHUB_LINK) -> str:
        """`link` is the run's page, with the names of variables in braces."""
        targets = " ".join(":".join((each.service, *each.variables)) for each in webhooks)
        source = files("matrixkit.notify").joinpath("last_resort.py").read_text("utf-8")
        python = shlex.quote(self.workflow.python)
        command = f"{python} -I - {self.workflow.name} {targets} <<'PYTHON'"
        return script(command, source.replace(_GITHUB_LINK, link), "PYTHON")

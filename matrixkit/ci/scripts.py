"""The scripts of a workflow's steps. What comes from outside reaches them only as variables."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from matrixkit.config.ci import Workflow
from matrixkit.config.notify import Webhook

# Outside the checkout, where it would count as source, and emptied by the runner for each job.
_WORK = 'work="$RUNNER_TEMP/matrixkit"'
_AGAINST = 'if [ -d "$work/plan/previous" ]; then runs+=(--against "$work/plan/previous"); fi'
# Naming the plan's record makes its absence an error.
_RUNS = (_WORK, 'runs=("$work/run/plan" "$work/run")', _AGAINST)
# Past this size, the cells' artifacts are kept only with their shards.
_MAX_COPIED_MB = 200
_WITHHELD = (
    "No shard ran: GitHub withheld the plan, because it contains a line of a secret."
    " Store each secret as one line (jq -c, or base64), and no short or common value as a secret."
)


def _lines(*lines: str) -> str:
    return "".join(f"{line.rstrip()}\n" for line in lines if line)


@dataclass(frozen=True)
class Scripts:
    workflow: Workflow
    # None if matrixkit finds it unaided.
    config: str | None

    def _matrixkit(self, command: str) -> str:
        config = f" --config {shlex.quote(self.config)}" if self.config else ""
        return f"matrixkit {command}{config}"

    def install(self, commands: Sequence[str]) -> str:
        return _lines(
            f'{shlex.quote(self.workflow.python)} -m venv "$RUNNER_TEMP/matrixkit-venv"',
            'export VIRTUAL_ENV="$RUNNER_TEMP/matrixkit-venv"',
            'programs="$VIRTUAL_ENV/bin"',
            '[ -d "$programs" ] || programs="$VIRTUAL_ENV/Scripts"',
            'echo "$programs" >> "$GITHUB_PATH"',
            # In Git Bash, pwd gives the path without the drive's colon.
            'PATH="$(cd "$programs" && pwd):$PATH"',
            *commands,
        )

    def prepare(self) -> str:
        return _lines(*self.workflow.prepare)

    def fetch_history(self, artifact: str) -> str:
        return _lines(_WORK, f'matrixkit ci fetch {artifact} --output "$work/plan/previous"')

    def plan(self) -> str:
        workflow = self.workflow
        default = shlex.quote(",".join(workflow.runner))
        idle = shlex.quote(",".join(workflow.report_runner))
        return _lines(
            *self._selection(),
            f"jobs=$({self._matrixkit('ci plan')} --shards {workflow.shards} \\",
            f"  --default-runner={default} --idle-runner={idle} \\",
            '  --output "$work/plan/record" "${options[@]}")',
            'if [ "$jobs" = "[]" ]; then echo jobs=none >> "$GITHUB_OUTPUT"; exit; fi',
            "# GitHub withholds an output that holds any line of a secret, such as a lone brace.",
            "# So the jobs go as one JSON string, in which braces and brackets are escaped.",
            r"""jobs=$(sed -e 's/[\\"]/\\&/g' -e 's/{/\\u007b/g' -e 's/}/\\u007d/g' """ + "\\",
            r"""  -e 's/\[/\\u005b/g' -e 's/]/\\u005d/g' <<< "$jobs")""",
            """printf 'jobs="%s"\\n' "$jobs" >> "$GITHUB_OUTPUT" """,
        )

    def run(self, caches: Sequence[str]) -> str:
        fresh = 'if [ "$GITHUB_EVENT_NAME" = schedule ]; then options+=(--fresh); fi'
        clear = shlex.join(f"--clear-cache={name}" for name in caches)
        return _lines(
            *self._selection(),
            fresh if self.workflow.schedule else "",
            f'if [ "$MATRIXKIT_CLEAR" = true ]; then options+=({clear}); fi' if caches else "",
            "unset GITHUB_STEP_SUMMARY  # The report job writes the one summary.",
            "# A cancel signals only the step's first process.",
            f'exec {self._matrixkit("run")} --runner="$MATRIXKIT_RUNNER" \\',
            '  --shard "$MATRIXKIT_SHARD" --output "$work/record" "${options[@]}"',
        )

    def _selection(self) -> list[str]:
        """Return the lines that select cells, which the plan job and every shard share."""
        workflow = self.workflow
        # `[-]` matches a hyphen, and cannot be taken for an option.
        words = [f"[-]{p[1:]}" if p.startswith("-") else p for p in workflow.select]
        words += [f"--tag={tag}" for tag in workflow.tag]
        lines = [_WORK, f"options=({shlex.join(words)})"]
        if workflow.by_hand:
            lines += [
                "read -ra typed <<< \"${MATRIXKIT_PATTERNS//$'\\n'/ }\"",
                "# A leading - becomes the wildcard [-], so that no pattern is read as an option.",
                'if [ "${#typed[@]}" != 0 ]; then options=("${typed[@]/#-/[-]}"); fi',
            ]
        if workflow.runtime:
            lines.append(f"options+=({shlex.quote(f'--runtime={workflow.runtime}')})")
        if workflow.pull_request:
            lines.append(
                'if [ -n "$MATRIXKIT_BASE" ]; then options+=(--changed "$MATRIXKIT_BASE"); fi'
            )
        timings = 'options+=(--timings "$work/plan/previous")'
        return [*lines, f'if [ -d "$work/plan/previous" ]; then {timings}; fi']

    def rename(self) -> str:
        """Rename the files that GitHub refuses, as one would lose the whole record."""
        return _lines(
            r"""refused=$'[":<>|*?\r\n]'""",
            'find "$RUNNER_TEMP/matrixkit/record" -depth -name "*$refused*" -print0 |',
            "  while IFS= read -rd '' path; do",
            "    name=${path##*/}",
            '    mv -T --backup=numbered "$path" "${path%/*}/${name//$refused/_}"',
            "  done",
        )

    def clean(self) -> str:
        return self._matrixkit("clean")

    def report(self) -> str:
        report = self._matrixkit("report")
        return _lines(
            *_RUNS,
            'mkdir -p "$work/run" "$work/report"',
            'mv "$work/plan/record" "$work/run/plan"',
            "status=0",
            f'{report} "${{runs[@]}}" --format text || status=$?',
            'if [ "$status" != 0 ] && [ "$MATRIXKIT_PLAN_WITHHELD" = true ]; then',
            f'  why="{_WITHHELD}"',
            '  echo "::error::$why"',
            """  printf '\\n%s\\n' "$why" >> "$GITHUB_STEP_SUMMARY" """,
            "fi",
            'if [ "$status" = 0 ] && [[ ! $MATRIXKIT_SHARDS =~ ^(success|skipped)$ ]]; then',
            '  echo "::error::The records are green, but a job that was to write one failed."',
            "  exit 3",
            "fi",
            "for each in json:report.json junit:junit.xml; do",
            f'  {report} "${{runs[@]}}" --format "${{each%:*}}" \\',
            '    > "$work/report/${each#*:}" || true',
            "done",
            *self._page(),
            'if [ -s "$work/report/report.json" ]; then echo read=true >> "$GITHUB_OUTPUT"; fi',
            'exit "$status"',
        )

    def _page(self) -> list[str]:
        """Write the page beside a copy of the records, so that its links work in a download."""
        return [
            'copy="$work/report/records"',
            'cp -al "$work/run" "$copy" || true',
            f'if [ "$(du -sm "$work/run" | cut -f1)" -gt {_MAX_COPIED_MB} ]; then',
            """  find "$copy" -name 'attempt-*-artifacts' -prune -exec rm -rf {} + || true""",
            "fi",
            f'{self._matrixkit("report")} "$copy/plan" "$copy" "${{runs[@]:2}}" --format html \\',
            '  -o "$work/report/report.html" || true',
        ]

    def keep_history(self) -> str:
        return _lines(*_RUNS, 'matrixkit ci history "${runs[@]}" --output "$work/history"')

    def notify(self) -> str:
        return _lines(*_RUNS, f'exec {self._matrixkit("notify")} "${{runs[@]}}"')

    def notify_fallback(self, webhooks: Sequence[Webhook]) -> str:
        targets = " ".join(":".join((each.service, *each.variables)) for each in webhooks)
        source = files("matrixkit.notify").joinpath("last_resort.py").read_text("utf-8")
        python = shlex.quote(self.workflow.python)
        return _lines(f"{python} -I - {self.workflow.name} {targets} <<'PYTHON'", source, "PYTHON")

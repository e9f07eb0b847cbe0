"""The scripts of a GitHub workflow. What comes from outside reaches them only as variables."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from matrixkit.ci.common_scripts import (
    JOB_FAILED,
    RUNS,
    USE_TIMINGS,
    WRITE_HISTORY,
    CommonScripts,
    script,
)

# Outside the checkout, where it would count as source, and emptied by the runner for each job.
_WORK = 'work="$RUNNER_TEMP/matrixkit"'
_RUNS = (_WORK, *RUNS)
_WITHHELD = (
    "No shard ran: GitHub withheld the plan, because it contains a line of a secret."
    " Store each secret as one line (jq -c, or base64), and no short or common value as a secret."
)


class Scripts(CommonScripts):
    def install(self, commands: Sequence[str]) -> str:
        return script(
            *self.make_venv('"$RUNNER_TEMP/matrixkit-venv"'),
            'programs="$VIRTUAL_ENV/bin"',
            '[ -d "$programs" ] || programs="$VIRTUAL_ENV/Scripts"',
            'echo "$programs" >> "$GITHUB_PATH"',
            # In Git Bash, pwd gives the path without the drive's colon.
            'PATH="$(cd "$programs" && pwd):$PATH"',
            *commands,
        )

    def prepare(self) -> str:
        return script(*self.workflow.prepare)

    def fetch_history(self, artifact: str) -> str:
        return script(_WORK, f'matrixkit ci fetch {artifact} --output "$work/plan/previous"')

    def plan(self) -> str:
        workflow = self.workflow
        default = shlex.quote(",".join(workflow.runner))
        idle = shlex.quote(",".join(workflow.report_runner))
        return script(
            *self._selection(),
            f"jobs=$({self.matrixkit('ci plan')} --shards {workflow.shards} \\",
            f"  --default-runner={default} --idle-runner={idle} \\",
            '  --output "$work/plan/record" "${options[@]}")',
            'if [ "$jobs" = "[]" ]; then echo jobs=none >> "$GITHUB_OUTPUT"; exit; fi',
            "# GitHub withholds an output that holds any line of a secret, such as a lone brace.",
            "# So the jobs go as one JSON string, in which braces and brackets are escaped.",
            r"""jobs=$(sed -e 's/[\\"]/\\&/g' -e 's/{/\\u007b/g' -e 's/}/\\u007d/g' """ + "\\",
            r"""  -e 's/\[/\\u005b/g' -e 's/]/\\u005d/g' <<< "$jobs")""",
            """printf 'jobs="%s"\\n' "$jobs" >> "$GITHUB_OUTPUT" """,
        )

    def push_snapshots(self) -> str:
        return script(*self._cells(), self._fresh(is_prepared=True), f"exec {self.push()}")

    def _fresh(self, *, is_prepared: bool) -> str:
        if not self.workflow.schedule:
            return ""
        # The id stays the same when only a failed shard is run again.
        option = '--fresh-once "$GITHUB_RUN_ID"' if is_prepared else "--fresh"
        return f'if [ "$GITHUB_EVENT_NAME" = schedule ]; then options+=({option}); fi'

    def run(self, caches: Sequence[str], *, blames: bool, is_prepared: bool) -> str:
        clear = shlex.join(f"--clear-cache={name}" for name in caches)
        return script(
            *self._selection(),
            self._fresh(is_prepared=is_prepared),
            f'if [ "$MATRIXKIT_CLEAR" = true ]; then options+=({clear}); fi' if caches else "",
            self.blame('[ "$GITHUB_EVENT_NAME" != pull_request ]') if blames else "",
            "unset GITHUB_STEP_SUMMARY  # The report job writes the one summary.",
            "# A cancel signals only the step's first process.",
            f'exec {self.matrixkit("run")} --runner="$MATRIXKIT_RUNNER" \\',
            '  --shard "$MATRIXKIT_SHARD" --output "$work/record" "${options[@]}"',
        )

    def _selection(self) -> list[str]:
        """Return the lines that select cells, which the plan job and every shard share."""
        return [_WORK, *self._cells(), USE_TIMINGS]

    def _cells(self) -> list[str]:
        workflow = self.workflow
        # `[-]` matches a hyphen, and cannot be taken for an option.
        words = [f"[-]{p[1:]}" if p.startswith("-") else p for p in workflow.select]
        words += [f"--tag={tag}" for tag in workflow.tag]
        lines = [f"options=({shlex.join(words)})"]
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
        return lines

    def rename(self) -> str:
        """Rename the files that GitHub refuses, as one would lose the whole record."""
        return script(
            r"""refused=$'[":<>|*?\r\n]'""",
            'find "$RUNNER_TEMP/matrixkit/record" -depth -name "*$refused*" -print0 |',
            "  while IFS= read -rd '' path; do",
            "    name=${path##*/}",
            '    mv -T --backup=numbered "$path" "${path%/*}/${name//$refused/_}"',
            "  done",
        )

    def clean(self) -> str:
        return self.matrixkit("clean")

    def report(self) -> str:
        return script(
            *_RUNS,
            'mkdir -p "$work/run" "$work/report"',
            'mv "$work/plan/record" "$work/run/plan"',
            *self.verdict(),
            'if [ "$status" != 0 ] && [ "$MATRIXKIT_PLAN_WITHHELD" = true ]; then',
            f'  why="{_WITHHELD}"',
            '  echo "::error::$why"',
            """  printf '\\n%s\\n' "$why" >> "$GITHUB_STEP_SUMMARY" """,
            "fi",
            'if [ "$status" = 0 ] && [[ ! $MATRIXKIT_SHARDS =~ ^(success|skipped)$ ]]; then',
            f'  echo "::error::{JOB_FAILED}"',
            "  exit 3",
            "fi",
            *self.documents(),
            'if [ -s "$work/report/report.json" ]; then echo read=true >> "$GITHUB_OUTPUT"; fi',
            'exit "$status"',
        )

    def keep_history(self) -> str:
        return script(*_RUNS, WRITE_HISTORY)

    def notify(self) -> str:
        return script(*_RUNS, f'exec {self.matrixkit("notify")} "${{runs[@]}}"')

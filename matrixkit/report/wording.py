"""The text that every kind of report shares: phrases, figures and the ends of logs."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from statistics import median

from msgspec.structs import replace

from matrixkit.agent.diagnosis import DIAGNOSIS_MARK
from matrixkit.agent.log import tail
from matrixkit.judge.log_tail import lines_of
from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Attempt, Device, Result, Status
from matrixkit.model.text import counted, duration, some
from matrixkit.record.record import Record

STYLES = {
    Status.PASSED: "green",
    Status.FLAKY: "yellow",
    Status.FAILED: "bold red",
    Status.TIMEOUT: "bold red",
    Status.ERROR: "bold magenta",
    Status.SKIPPED: "dim",
    Status.CANCELLED: "yellow",
    Status.MISSING: "bold magenta",
}
VERDICTS = {
    ExitCode.GREEN: "PASSED",
    ExitCode.FAILED: "FAILED",
    ExitCode.NO_VERDICT: "NO VERDICT",
    ExitCode.INTERRUPTED: "INTERRUPTED",
}
TRENDS = {"new": "new", "still": "still red", "fixed": "fixed"}
# Nothing that ends a link in HTML, Markdown or a chat service's markup.
_WEB_ADDRESS = re.compile(r"https?://[\w.~:/?#@!$&+,;=%-]{1,500}", re.ASCII)
# GitHub Actions obeys these if a report is printed to its log.
_WORKFLOW_COMMAND = re.compile(r"#(?=#\[)|^[^\S\n]*:(?=:)", re.MULTILINE)
_SLOWDOWN_FACTOR = 1.5
_NOTICEABLE_SECONDS = 30
_EXCERPT_BYTES = 32 << 10


def totals(record: Record) -> str:
    counts = ", ".join(f"{count} {status.value}" for status, count in record.totals.items())
    if not record.cells:
        return f"nothing to run: {record.plan.empty_because}"
    text = f"{counted(len(record.cells), 'cell')}: {counts}"
    if excused := sum(result.is_excused for result in record.all_results):
        text += f" ({excused} in quarantine)"
    if record.end:
        text += f" in {duration(max(0, record.end.finished - record.plan.started))}"
    return text


def run_notes(record: Record) -> list[str]:
    """Return what the reader must know about the run as a whole."""
    found = list(record.end.notes) if record.end else ["the run was killed, or is still going"]
    if record.outdated:
        found.insert(0, record.outdated)
    if record.end and record.end.fault:
        found.append(f"the record is incomplete: {record.end.fault}")
    results = record.all_results
    if set(record.totals) == {Status.SKIPPED}:
        found.append("every cell was skipped, so nothing was tested")
    elif results and all(r.quarantined or r.status is Status.SKIPPED for r in results):
        found.append("every cell is skipped or in quarantine, so nothing was proven")
    found += _runner_notes(record)
    if shard := record.plan.shard:
        found.append(f"this record is shard {shard[0]} of {shard[1]}")
    return found


def _runner_notes(record: Record) -> list[str]:
    shown = {cell.runner for cell in record.cells}
    if record.plan.runner is not None:
        shown.add(record.plan.runner)
    if others := sorted({cell.runner for cell in record.plan.cells} - shown):
        # One shard of several lacks some runners by chance, and is known to be a part.
        if record.plan.runner is None and record.plan.shard:
            return []
        return [f"this leaves out the cells for other runners: {some(others, 5)}"]
    reported = {cell.runner for cell in record.cells if cell.id in record.results}
    silent = sorted({cell.runner for cell in record.cells} - reported)
    if record.end and reported and silent:
        advice = "if they were not to run, name the one that was with --runner"
        return [f"no result came back for the cells of some runners ({some(silent, 5)}); {advice}"]
    return []


def web_address(record: Record) -> str | None:
    """Return the CI run's page. A record can come from anywhere, so only a plain URL counts."""
    url = record.plan.origin.url
    return url if url and _WEB_ADDRESS.fullmatch(url) else None


def flake_rate(result: Result) -> float:
    """Return the share of its recent runs in which it passed only after a retry."""
    return sum(each.status is Status.FLAKY for each in result.history) / max(1, len(result.history))


def usual_seconds(result: Result) -> float | None:
    passes = [each.seconds for each in result.past if each.status.is_pass]
    return median(passes) if passes else None


def history_warnings(result: Result) -> list[str]:
    """Say whether a cell that passed has been flaky, or was slower than usual."""
    if not result.status.is_pass or not result.past:
        return []
    found = [f"flake rate {flake_rate(result):.0%}"] if flake_rate(result) else []
    usual, now = usual_seconds(result), result.history[-1].seconds
    if usual and now > max(_SLOWDOWN_FACTOR * usual, usual + _NOTICEABLE_SECONDS):
        found.append(f"usually {duration(usual)}")
    return found


def metric_history(result: Result, name: str) -> list[float]:
    return [each.metrics[name] for each in result.history if name in each.metrics]


def history(result: Result) -> str | None:
    """Describe the cell's recent runs in one line."""
    if not result.past:
        return None
    runs = result.history
    passed = sum(each.status.is_pass for each in runs)
    parts = [f"passed {passed} of its last {counted(len(runs), 'run')}"]
    red_streak = list(takewhile(lambda each: each.status.is_red, reversed(runs)))
    if len(red_streak) > 1:
        parts.append(f"red for {len(red_streak)} in a row")
    if rate := flake_rate(result):
        parts.append(f"flake rate {rate:.0%}")
    if usual := usual_seconds(result):
        parts.append(f"usually {duration(usual)}")
    for name in runs[-1].metrics:
        values = [f"{value:g}" for value in metric_history(result, name)]
        if len(values) > 1:
            parts.append(f"{name} {' → '.join(values[-4:])}")
    return "; ".join(parts)


def facts(cell: Cell, result: Result) -> dict[str, str]:
    """Return what is known about how a cell ended, by label."""
    last = result.attempts[-1] if result.attempts else None
    exit_code = result.outcome.exit_code
    quarantine = cell.settings.quarantine if result.quarantined else None
    known = {
        "why": result.outcome.reason,
        "fix": result.outcome.fix,
        "cause": result.outcome.cause,
        "exit status": str(exit_code) if exit_code else None,
        "quarantine": quarantine and f"{quarantine.reason} (until {quarantine.until})",
        "history": history(result),
        "owners": ", ".join(cell.settings.owners),
        "time": last and duration(result.seconds),
        "runtime": result.runtime,
        "machine": result.machine,
        "devices": last and devices(last.devices),
        "log": result.log,
        "artifacts": last and last.artifacts,
    }
    return {name: value for name, value in known.items() if value}


def number(value: float) -> str:
    return f"{value:.10g}"


def devices(held: Sequence[Device]) -> str:
    return f"{held[0].pool} {','.join(device.id for device in held)}" if held else ""


def escape_commands(text: str, replacement: str = "&#{code};") -> str:
    """Break up workflow commands. The default leaves XML and HTML reading the same."""

    def escape(match: re.Match[str]) -> str:
        mark = match[0][-1]
        return match[0][:-1] + replacement.format(mark=mark, code=ord(mark))

    return _WORKFLOW_COMMAND.sub(escape, text)


def excerpt(record: Record, result: Result, max_lines: int, width: int = 200) -> list[str]:
    """Return the last lines that the cell itself printed."""
    log = record.file(result.log)
    if log is None:
        return []
    own = tail(log, _EXCERPT_BYTES).partition(DIAGNOSIS_MARK)[0]
    lines: list[str] = []
    for raw in reversed(own.splitlines()):
        lines[:0] = lines_of(raw)
        if len(lines) == max_lines:
            break
    return [line if len(line) <= width else line[: width - 1] + "…" for line in lines]


class Excerpts:
    """The ends of a run's logs, which get shorter as there are more of them."""

    def __init__(self, record: Record, total_bytes: int) -> None:
        self._record = record
        logs: Counter[bool] = Counter()
        for result in record.all_results:
            outcomes = [attempt.outcome for attempt in result.attempts] or [result.outcome]
            logs.update(outcome.status.is_pass for outcome in outcomes)
        self._bytes_per_pass = total_bytes // 5 // max(1, logs[True])
        self._bytes_per_failure = total_bytes * 4 // 5 // max(1, logs[False])

    def of(self, result: Result, attempt: Attempt | None = None) -> str:
        if attempt:
            result = replace(result, outcome=attempt.outcome, attempts=(attempt,))
        max_lines = 15 if result.status.is_pass else 80
        room = self._bytes_per_pass if result.status.is_pass else self._bytes_per_failure
        kept: list[str] = []
        for line in reversed(excerpt(self._record, result, max_lines, min(500, room // 2))):
            room -= len(escape_commands(html.escape(line)).encode()) + 1
            if room < 0:
                break
            kept.append(line)
        return "\n".join(reversed(kept))

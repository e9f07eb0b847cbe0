"""The text that every kind of report shares: phrases and figures."""

from __future__ import annotations

import html
import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from statistics import median

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Device, Outcome, Result, Status
from matrixkit.model.testcases import Tests
from matrixkit.model.text import counted, duration, plain, some
from matrixkit.record.device_time import DeviceTime
from matrixkit.record.record import Record
from matrixkit.report import culprits

STYLES = {
    Status.PASSED: "green",
    Status.FLAKY: "yellow",
    Status.FAILED: "bold red",
    Status.TIMEOUT: "bold red",
    Status.ERROR: "bold magenta",
    Status.SKIPPED: "dim",
    Status.CANCELLED: "yellow",
    Status.MISSING: "bold magenta",
    Status.RUNNING: "cyan",
    Status.WAITING: "yellow",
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


def verdict(record: Record) -> str:
    return "RUNNING" if record.is_live else VERDICTS[record.verdict]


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


def device_minutes(record: Record) -> str | None:
    """Such as `device-minutes: 52.1 used, 7.9 idle, 12.0 on cells that failed`."""
    used, idle, failed = DeviceTime.of(record)
    if not used and not idle:
        return None
    parts = {"used": used, "idle": idle, "on cells that failed": failed}
    known = (f"{minutes(value)} {words}" for words, value in parts.items() if value is not None)
    return f"device-minutes: {', '.join(known)}"


def minutes(seconds: float) -> str:
    return f"{seconds / 60:,.{2 if 0 < seconds < 60 else 1}f}"


def run_notes(record: Record) -> list[str]:
    """Return what the reader must know about the run as a whole."""
    unended = "the run is still going" if record.is_live else "the run was killed"
    found = list(record.end.notes) if record.end else [unended]
    if arguments := record.plan.arguments:
        found.append(f"with the arguments {shlex.join(arguments)}, so no part of the history")
    if record.outdated:
        found.insert(0, record.outdated)
    if record.end and record.end.fault:
        found.append(f"the record is incomplete: {record.end.fault}")
    results = record.asked_for
    if set(record.totals) == {Status.SKIPPED}:
        found.append("every cell was skipped, so nothing was tested")
    elif results and all(r.quarantined or r.status is Status.SKIPPED for r in results):
        which = "every cell that was asked for" if record.plan.only_needed else "every cell"
        found.append(f"{which} is skipped or in quarantine, so nothing was proven")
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
        **places(result.outcome),
        "culprit": result.culprit and culprits.describe(result.culprit),
        "blame": result.culprit_reason,
        "fix": result.outcome.fix,
        "needs": some(cell.needs, 8),
        "tests": result.tests and test_counts(result.tests),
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


def places(outcome: Outcome) -> dict[str, str]:
    """Return the failed frame and command by label, as far as the reason does not give them."""
    reason = outcome.reason or ""
    parts = (outcome.frame, ranks([outcome.rank]))
    found = {"at": ", ".join(part for part in parts if part and part not in reason)}
    if command := outcome.command:
        found["command"] = f"{command.text} ({command.place})"
    return {name: value for name, value in found.items() if value}


def ranks(numbers: Iterable[int | None]) -> str:
    """Such as `rank 1`, or `ranks 0, 2-7`."""
    known = sorted({each for each in numbers if each is not None})
    spans = []
    for _, run in groupby(enumerate(known), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(known) == 1 else 'ranks'} {some(spans, 8)}" if known else ""


def test_counts(tests: Tests) -> str:
    counts = {"passed": tests.passed, "failed": tests.failed, "skipped": tests.skipped}
    return ", ".join(f"{count} {words}" for words, count in counts.items() if count) or "none"


def test_summary(tests: Tests) -> str:
    """Such as `24 of 120 tests failed (3 new)`, or `117 tests passed, 3 skipped`."""
    if tests.failed:
        new = sum(failure.trend == "new" for failure in tests.failures)
        ran = counted(tests.passed + tests.failed, "test")
        return f"{tests.failed} of {ran} failed" + (f" ({new} new)" if new else "")
    if not tests.passed:
        return f"{counted(tests.skipped, 'test')} skipped"
    skipped = f", {tests.skipped} skipped" if tests.skipped else ""
    return f"{counted(tests.passed, 'test')} passed{skipped}"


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


def narrowed(line: str, width: int) -> str:
    return line if len(line) <= width else line[: width - 1] + "…"


def last_that_fit(lines: Sequence[str], room: int) -> str:
    """Join as many of the last lines as take that many bytes in XML or HTML."""
    width = max(1, min(500, room // 2))
    kept: list[str] = []
    for line in reversed(lines):
        line = narrowed(plain(line), width)
        room -= len(escape_commands(html.escape(line)).encode()) + 1
        if room < 0:
            break
        kept.append(line)
    return "\n".join(reversed(kept))

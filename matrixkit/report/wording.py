"""What every kind of report and message says alike: phrases, figures and the ends of logs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile
from statistics import median

from matrixkit.agent.log import tail
from matrixkit.agent.supervise import DIAGNOSIS_MARK
from matrixkit.judge.log_tail import lines_of
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Device, Result, Status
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
_SLOWER = 1.5
_NOTICEABLE_SECONDS = 30
_EXCERPT_BYTES = 32 << 10


def totals(record: Record) -> str:
    counts = ", ".join(f"{count} {status.value}" for status, count in record.totals.items())
    if not record.cells:
        return f"nothing to run: {record.plan.empty_because}"
    text = f"{counted(len(record.cells), 'cell')}: {counts}"
    if excused := sum(result.is_excused for _, result in record.rows):
        text += f" ({excused} in quarantine)"
    if record.end:
        text += f" in {duration(max(0, record.end.finished - record.plan.started))}"
    return text


def remarks(record: Record) -> list[str]:
    """What the reader must know about the run as a whole."""
    found = list(record.end.notes) if record.end else ["the run was killed, or is still going"]
    if record.outdated:
        found.insert(0, record.outdated)
    if record.end and record.end.fault:
        found.append(f"the record is incomplete: {record.end.fault}")
    results = [result for _, result in record.rows]
    if set(record.totals) == {Status.SKIPPED}:
        found.append("every cell was skipped, so nothing was tested")
    elif results and all(r.quarantined or r.status is Status.SKIPPED for r in results):
        found.append("every cell is skipped or in quarantine, so nothing was proven")
    found += _about_runners(record)
    if shard := record.plan.shard:
        found.append(f"this record is shard {shard[0]} of {shard[1]}")
    return found


def _about_runners(record: Record) -> list[str]:
    shown = {cell.runner for cell in record.cells}
    if record.plan.runner is not None:
        shown.add(record.plan.runner)
    if others := sorted({cell.runner for cell in record.plan.cells} - shown):
        # One shard of several lacks some runners by chance, and is known to be a part.
        if record.plan.runner is None and record.plan.shard:
            return []
        return [f"this leaves out the cells for other runners: {some(others, 5)}"]
    heard_from = {cell.runner for cell in record.cells if cell.id in record.results}
    silent = sorted({cell.runner for cell in record.cells} - heard_from)
    if record.end and heard_from and silent:
        advice = "if they were not to run, name the one that was with --runner"
        return [f"no result came back for the cells of some runners ({some(silent, 5)}); {advice}"]
    return []


def web_address(record: Record) -> str | None:
    """The CI run's page. A record can come from anywhere, so only a plain address is linked."""
    url = record.plan.origin.url
    return url if url and _WEB_ADDRESS.fullmatch(url) else None


def flake_rate(result: Result) -> float:
    """The share of its recent runs in which it passed only after a retry."""
    return sum(each.status is Status.FLAKY for each in result.history) / max(1, len(result.history))


def usual_seconds(result: Result) -> float | None:
    passes = [each.seconds for each in result.past if each.status.is_pass]
    return median(passes) if passes else None


def oddities(result: Result) -> list[str]:
    """What its history says about a pass, if that is worth a glance."""
    if not result.status.is_pass or not result.past:
        return []
    found = [f"flake rate {flake_rate(result):.0%}"] if flake_rate(result) else []
    usual, now = usual_seconds(result), result.history[-1].seconds
    if usual and now > max(_SLOWER * usual, usual + _NOTICEABLE_SECONDS):
        found.append(f"usually {duration(usual)}")
    return found


def metric_history(result: Result, name: str) -> list[float]:
    return [each.metrics[name] for each in result.history if name in each.metrics]


def history(result: Result) -> str | None:
    if not result.past:
        return None
    story = result.history
    passed = sum(each.status.is_pass for each in story)
    parts = [f"passed {passed} of its last {counted(len(story), 'run')}"]
    red = len(list(takewhile(lambda each: each.status.is_red, reversed(story))))
    parts += [f"red for {red} in a row"] if red > 1 else []
    parts += [f"flake rate {flake_rate(result):.0%}"] if flake_rate(result) else []
    parts += [f"usually {duration(usual)}"] if (usual := usual_seconds(result)) else []
    for name in story[-1].metrics:
        values = [f"{value:g}" for value in metric_history(result, name)]
        parts += [f"{name} {' → '.join(values[-4:])}"] if len(values) > 1 else []
    return "; ".join(parts)


def devices(held: Sequence[Device]) -> str:
    return f"{held[0].pool} {','.join(device.id for device in held)}" if held else ""


def grouped(results: Sequence[Result]) -> list[list[Result]]:
    """Cells that one fault kept from starting share one entry."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        has_own_story = result.attempts and result.status is not Status.CANCELLED
        groups[result.id if has_own_story else (result.outcome, result.setup_log)].append(result)
    return list(groups.values())


def excerpt(record: Record, result: Result, most: int, width: int = 200) -> list[str]:
    """The last lines that the cell itself printed."""
    if (log := record.file(result.log)) is None:
        return []
    own = tail(log, _EXCERPT_BYTES).partition(DIAGNOSIS_MARK)[0]
    lines: list[str] = []
    for raw in reversed(own.splitlines()):
        lines[:0] = lines_of(raw)
        if len(lines) == most:
            break
    return [line if len(line) <= width else line[: width - 1] + "…" for line in lines]

"""The summary for a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Result, Status
from matrixkit.model.text import duration, one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import wording
from matrixkit.report.invocation import Invocation

_MOST_PASSES_LISTED = 60
_MOST_NAMED = 8
_EXCERPT_LINES = 10
_MOST_EXCERPTS = 10


def summary(record: Record, invocation: Invocation, here: Path) -> Iterator[Text]:
    """Paths are shown from `here`."""
    results = [result for _, result in record.rows]
    yield Text(f"matrixkit run {plain(record.plan.run_id)}", "bold")
    for remark in wording.remarks(record):
        yield Text(plain(remark))
    yield from _overview(results)
    troubled = wording.grouped([result for result in results if result.status.is_red])
    for number, group in enumerate(troubled):
        yield Text()
        yield from _trouble(record, group, invocation, here, with_excerpt=number < _MOST_EXCERPTS)
    for result in results:
        for warning in result.warnings:
            yield Text.assemble(("warning ", "yellow"), plain(f"{result.id}: {warning}"))
    yield Text()
    yield Text(f"record: {_shown(record.folder, here)}", "dim")
    style = "bold green" if record.verdict is ExitCode.GREEN else "bold red"
    yield Text.assemble((wording.VERDICTS[record.verdict], style), f"  {wording.totals(record)}")


def status_line(result: Result, width: int = 0) -> Text:
    details = [duration(result.seconds)] if result.attempts else []
    if len(result.attempts) > 1:
        details.append(f"{len(result.attempts)} attempts")
    if result.status in (Status.SKIPPED, Status.FLAKY) and result.outcome.reason:
        details.append(one_line(result.outcome.reason))
    elif result.status.is_red and result.outcome.cause:
        details.append(one_line(result.outcome.cause))
    line = Text.assemble(_label(result.status), plain(result.id).ljust(width), "  ")
    line.append(", ".join(details), "dim").rstrip()
    return line


def _overview(results: Sequence[Result]) -> Iterator[Text]:
    unanswered = (Status.CANCELLED, Status.MISSING)
    listed = [result for result in results if result.status not in unanswered]
    if sum(result.status is Status.PASSED for result in listed) > _MOST_PASSES_LISTED:
        listed = [result for result in listed if result.status is not Status.PASSED]
    width = min(70, max((len(result.id) for result in listed), default=0))
    yield from (status_line(result, width) for result in listed)
    for group in wording.grouped([result for result in results if result.status in unanswered]):
        reason = one_line(group[0].outcome.reason or "")
        yield Text.assemble(_label(group[0].status), _names(group), (f"  {reason}", "dim"))


def _trouble(
    record: Record, group: list[Result], invocation: Invocation, here: Path, *, with_excerpt: bool
) -> Iterator[Text]:
    first = group[0]
    outcome = first.outcome
    facts = [outcome.cause, first.runtime and f"runtime {first.runtime}"]
    facts.append(wording.devices(first.attempts[-1].devices) if first.attempts else None)
    facts.append(None if outcome.exit_code is None else f"exit status {outcome.exit_code}")
    yield Text.assemble(
        (f"{first.status.value} ", wording.STYLES[first.status]),
        (_names(group), "bold"),
        (plain(f" ({', '.join(filter(None, facts))})"), "dim"),
    )
    lines = wording.excerpt(record, first, _EXCERPT_LINES) if with_excerpt else []
    # A log that is only the evidence would say it twice.
    if len(lines) > 1 or (lines and lines[0].strip() not in (outcome.reason or "")):
        yield from (Text(f"  | {line}", "dim") for line in lines)
    log = record.file(first.log)
    for name, value in (
        ("why", outcome.reason and one_line(outcome.reason, 700)),
        ("fix", outcome.fix and one_line(outcome.fix)),
        ("log", log and _shown(log, here)),
        ("rerun", plain(invocation.rerun(record.plan, first.id))),
    ):
        if value:
            yield Text.assemble((f"  {name}:".ljust(9), "bold"), value)


def _label(status: Status) -> tuple[str, str]:
    return status.value.ljust(10), wording.STYLES[status]


def _names(group: Sequence[Result]) -> str:
    names = ", ".join(plain(result.id) for result in group[:_MOST_NAMED])
    return names + (f" and {len(group) - _MOST_NAMED} more" if len(group) > _MOST_NAMED else "")


def _shown(path: Path, here: Path) -> str:
    return plain(os.fspath(path.relative_to(here) if path.is_relative_to(here) else path))

"""Filling the page's templates from a record."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
from markupsafe import Markup

from matrixkit.model.cell import Cell
from matrixkit.model.result import Attempt, Result, Status
from matrixkit.model.settings import Metric
from matrixkit.model.text import counted, duration, file_name, one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import analysis, briefing, wording
from matrixkit.report.briefing import Trouble
from matrixkit.report.html.timeline import timelines
from matrixkit.report.invocation import Invocation

_LOG_BYTES = 6_000_000
_PACKAGE = "matrixkit.report.html"


@dataclass(frozen=True)
class CellView:
    """What cell.html shows."""

    cell: Cell
    result: Result
    facts: dict[str, str]
    commands: dict[str, str]
    # The end of each attempt's log, or else of the set-up's.
    logs: list[str]


def render(record: Record, invocation: Invocation) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    page = _environment().get_template("page.html")
    text = page.render(
        record=record,
        verdict=wording.VERDICTS[record.verdict],
        totals=wording.totals(record),
        shares=_shares(record),
        findings=briefing.findings(record),
        remarks=[*analysis.explanations(record), *wording.remarks(record)],
        url=wording.web_address(record),
        troubles=_joined(briefing.troubles(record)),
        grids=analysis.grids(record),
        timelines=timelines(record),
        owners=sorted({owner for cell in record.cells for owner in cell.settings.owners}),
        views=_views(record, invocation),
        style=style,
        script=script,
    )
    return briefing.defused(text)


def _joined(troubles: Sequence[Trouble]) -> list[Trouble]:
    """Rows that would differ only in their cells become one."""
    alike: dict[Hashable, Trouble] = {}
    for trouble in troubles:
        outcome = trouble.first.outcome
        story = (outcome.status, outcome.cause, outcome.reason, trouble.trend, *trouble.owners)
        row = alike.setdefault(story, Trouble(trouble.fault, [], []))
        row.cells.extend(trouble.cells)
        row.results.extend(trouble.results)
    return list(alike.values())


def _views(record: Record, invocation: Invocation) -> Iterator[CellView]:
    excerpts = briefing.Excerpts(record, _LOG_BYTES)
    for cell, result in sorted(record.rows, key=lambda row: _urgency(row[1])):
        logs = [excerpts.of(result, attempt) for attempt in result.attempts or [None]]
        commands = invocation.commands(record, cell.id)
        yield CellView(cell, result, briefing.facts(cell, result), commands, logs)


def _urgency(result: Result) -> tuple[bool, ...]:
    is_odd = result.is_excused or result.status is Status.FLAKY or bool(result.warnings)
    fault = briefing.fault(result)
    return fault != "code", fault != "machine", not fault, result.trend != "new", not is_odd


def _tone(result: Result, attempt: Attempt | None = None) -> str:
    """The class that gives an element its colour and mark. Red is only for what counts."""
    status = attempt.outcome.status if attempt else result.status
    if status.is_red and result.status.is_pass:
        return Status.FLAKY.value
    return "excused" if status.is_failure and result.quarantined else status.value


def _shares(record: Record) -> Iterator[tuple[str, float, float]]:
    """The stretches of the bar under the verdict: tone, start and width, in percent."""
    counts = Counter(_tone(result) for _, result in record.rows)
    start = 0.0
    for tone in [*(status.value for status in Status), "excused"]:
        if counts[tone]:
            width = 100 * counts[tone] / counts.total()
            yield tone, round(start, 3), round(width, 3)
            start += width


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "anchor": lambda cell_id: f"cell-{file_name(cell_id)}",
        "bounds": _bounds,
        "counted": counted,
        "devices": wording.devices,
        "duration": duration,
        "metric_history": wording.metric_history,
        "number": briefing.number,
        "one_line": one_line,
        "sparkline": _sparkline,
        "source_hash": _source_hash,
        "tone": _tone,
        "trend_words": wording.TRENDS.get,
        "utc": lambda moment: time.strftime("%a %Y-%m-%d %H:%M UTC", time.gmtime(moment)),
    }
    return environment


def _printable(value: object) -> object:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _bounds(metric: Metric | None) -> str:
    limits = (("at least", metric.min), ("at most", metric.max)) if metric else ()
    return ", ".join(f"{words} {briefing.number(n)}" for words, n in limits if n is not None)


def _sparkline(values: Sequence[float]) -> str:
    """The points of a line in a box of 60 by 16."""
    # Halved, so that the span of any two finite numbers is finite.
    halves = [value / 2 for value in values]
    low, span = min(halves), max(halves) - min(halves)
    heights = [(half - low) / span if span else 0.5 for half in halves]
    step = 56 / (len(values) - 1)
    return " ".join(f"{2 + n * step:.1f},{14 - 12 * each:.1f}" for n, each in enumerate(heights))


def _asset(name: str) -> Markup:
    return Markup((files(_PACKAGE) / "templates" / name).read_text(encoding="utf-8"))


def _source_hash(source: str) -> Markup:
    """The page's policy lets only this very text be its style or script."""
    return Markup(f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")

"""Fills the page's templates from a record."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice

import jinja2
from markupsafe import Markup

from matrixkit.model.cell import Cell
from matrixkit.model.result import Attempt, Result, Status
from matrixkit.model.settings import Metric
from matrixkit.model.testcases import Case
from matrixkit.model.text import counted, duration, file_name, one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import analysis, culprits, failed_tests, inside, wording
from matrixkit.report.analysis import FailureGroup
from matrixkit.report.excerpts import Excerpts
from matrixkit.report.html.curves import SIZE, CellCharts, Charts
from matrixkit.report.html.errors import ErrorViews, fair_share
from matrixkit.report.html.history import history_grid
from matrixkit.report.html.links import LinkRow, Links
from matrixkit.report.html.timeline import timelines
from matrixkit.report.invocation import Invocation

_LOG_BYTES = 6_000_000
# The cells share this many lines for the names of their failed tests.
_MAX_LISTED = 100_000
_LINKED = ("log", "artifacts")
_PACKAGE = "matrixkit.report.html"


@dataclass(frozen=True)
class CellView:
    """What cell.html shows."""

    cell: Cell
    result: Result
    facts: dict[str, str]
    commands: dict[str, str]
    files: list[LinkRow]
    charts: CellCharts
    # The end of each attempt's log, or else of the set-up's.
    logs: list[str]
    evidence: str
    # Each with the end of its own output.
    parts: list[tuple[inside.PartView, str]]
    standstills: list[inside.Standstill]
    # Read as the page is written.
    failed: Iterator[Case]
    most_listed: int


def render(record: Record, invocation: Invocation) -> Iterator[str]:
    style, script = _asset("page.css"), _asset("page.js")
    links = Links(record, invocation.destination)
    environment = _environment()
    environment.filters["address"] = links.address
    page = environment.get_template("page.html")
    pieces = page.stream(
        record=record,
        verdict=wording.verdict(record),
        totals=wording.totals(record),
        device_minutes=wording.device_minutes(record),
        test_totals=failed_tests.totals(record),
        errors=ErrorViews(record),
        flaky=failed_tests.flaky(record),
        untested=analysis.untested(record),
        shares=_shares(record),
        findings=analysis.findings(record),
        notes=[*analysis.shared_axis_values(record), *wording.run_notes(record)],
        url=wording.web_address(record),
        failures=_merge_identical(analysis.failure_groups(record)),
        blamed=culprits.blamed(record),
        grids=analysis.grids(record),
        history=history_grid(record),
        timelines=timelines(record),
        owners=sorted({owner for cell in record.cells for owner in cell.settings.owners}),
        views=_views(record, invocation, links),
        style=style,
        script=script,
    )
    pieces.enable_buffering(100)
    return map(wording.escape_commands, pieces)


def _merge_identical(failures: Sequence[FailureGroup]) -> list[FailureGroup]:
    """Merge the rows that would differ only in their cells."""
    merged: dict[Hashable, FailureGroup] = {}
    for failure in failures:
        outcome = failure.first.outcome
        places = analysis.whereabouts(failure.first)
        key = (outcome.status, outcome.cause, failure.reason, failure.trend, *failure.owners)
        row = merged.setdefault((*key, *places), FailureGroup(failure.fault, [], []))
        row.cells.extend(failure.cells)
        row.results.extend(failure.results)
    return list(merged.values())


def _views(record: Record, invocation: Invocation, links: Links) -> Iterator[CellView]:
    excerpts = Excerpts(record, _LOG_BYTES)
    charts = Charts(record)
    counts = [result.tests.failed for result in record.all_results if result.tests]
    most_listed = fair_share(counts, _MAX_LISTED)
    for cell, result in sorted(record.rows, key=lambda row: _sort_key(row[1])):
        has_failures = result.tests and result.tests.failed
        cases = failed_tests.cases(record, result) if has_failures else ()
        facts = wording.facts(cell, result)
        yield CellView(
            cell=cell,
            result=result,
            facts={name: text for name, text in facts.items() if name not in _LINKED},
            files=links.rows(result),
            charts=charts.of(result),
            commands=invocation.commands(record, cell.id),
            logs=[excerpts.end(result, attempt) for attempt in result.attempts or [None]],
            evidence=excerpts.evidence(result.outcome),
            parts=[(view, excerpts.of_part(view.part)) for view in inside.parts(result)],
            standstills=inside.standstills(result),
            failed=islice((case for case in cases if case.status == "failed"), most_listed),
            most_listed=most_listed,
        )


def _sort_key(result: Result) -> tuple[bool, ...]:
    has_warning = result.is_excused or result.status is Status.FLAKY or bool(result.warnings)
    has_warning = has_warning or result.is_untested
    fault = analysis.fault(result)
    is_new = analysis.is_newly_red(result)
    return fault != "code", fault != "machine", not fault, not is_new, not has_warning


def _css_class(result: Result, attempt: Attempt | None = None) -> str:
    """Return the CSS class for an element's colour and mark. Red is only for what counts."""
    status = attempt.outcome.status if attempt else result.status
    if status.is_red and result.status.is_pass:
        return Status.FLAKY.value
    return "excused" if status.is_failure and result.quarantined else status.value


def _shares(record: Record) -> Iterator[tuple[str, float, float]]:
    """Yield each part of the bar under the verdict: class, start and width, in percent."""
    counts = Counter(_css_class(result) for result in record.all_results)
    start = 0.0
    for css_class in [*(status.value for status in Status), "excused"]:
        if counts[css_class]:
            width = 100 * counts[css_class] / counts.total()
            yield css_class, round(start, 3), round(width, 3)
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
    environment.globals["curve_size"] = SIZE
    environment.filters |= {
        "anchor": lambda cell_id: f"cell-{file_name(cell_id)}",
        "bounds": _bounds,
        "counted": counted,
        "devices": wording.devices,
        "duration": duration,
        "is_newly_red": analysis.is_newly_red,
        "metric_history": wording.metric_history,
        "number": wording.number,
        "one_line": one_line,
        "pass_count": _pass_count,
        "sparkline": _sparkline,
        "short_name": failed_tests.short_name,
        "tags": failed_tests.tags,
        "test_summary": wording.test_summary,
        "ranks": wording.ranks,
        "whereabouts": analysis.whereabouts,
        "source_hash": _source_hash,
        "css_class": _css_class,
        "trend_words": wording.TRENDS.get,
        "utc": lambda moment: time.strftime("%a %Y-%m-%d %H:%M UTC", time.gmtime(moment)),
    }
    return environment


def _printable(value: object) -> object:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _pass_count(result: Result) -> str:
    runs = result.history
    return f"passed {sum(each.status.is_pass for each in runs)} of {len(runs)}" if runs else ""


def _bounds(metric: Metric | None) -> str:
    limits = (("at least", metric.min), ("at most", metric.max)) if metric else ()
    return ", ".join(f"{words} {wording.number(n)}" for words, n in limits if n is not None)


def _sparkline(values: Sequence[float]) -> str:
    """Return the points of a line in a box of 60 by 16."""
    # Halved, so that the span of any two finite numbers is finite.
    halves = [value / 2 for value in values]
    low, span = min(halves), max(halves) - min(halves)
    heights = [(half - low) / span if span else 0.5 for half in halves]
    step = 56 / (len(values) - 1)
    return " ".join(f"{2 + n * step:.1f},{14 - 12 * each:.1f}" for n, each in enumerate(heights))


def _asset(name: str) -> Markup:
    return Markup((files(_PACKAGE) / "templates" / name).read_text(encoding="utf-8"))


def _source_hash(source: str) -> Markup:
    """Return the hash by which the page's policy allows this text as its style or script."""
    digest = hashlib.sha256(source.encode()).digest()
    return Markup(f"'sha256-{base64.b64encode(digest).decode()}'")

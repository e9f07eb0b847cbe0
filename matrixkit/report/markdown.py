"""The report as GitHub-flavoured Markdown, within a size limit.

All text that is not ours goes into code spans and blocks. Escaping would not do: GitHub makes
mentions, links, emoji and formulas out of escaped text too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import UNFINISHED, Result, Status
from matrixkit.model.text import counted, duration, one_line, plain, some
from matrixkit.record.record import Record
from matrixkit.report import analysis, culprits, excerpts, failed_tests, inside, wording
from matrixkit.report.analysis import FailureGroup
from matrixkit.report.failed_tests import SharedError
from matrixkit.report.invocation import Invocation

# GitHub drops the whole of a step summary that is over 1 MiB.
LIMIT_BYTES = 1_000_000
_MARKS = {
    Status.PASSED: "✅",
    Status.FLAKY: "🔁",
    Status.FAILED: "❌",
    Status.TIMEOUT: "⌛",
    Status.ERROR: "🔧",
    Status.SKIPPED: "⏭️",
    Status.CANCELLED: "🚫",
    Status.MISSING: "❓",
    Status.RUNNING: "▶️",
    Status.WAITING: "⏸️",
}
_VERDICT_MARKS = {ExitCode.GREEN: "✅", ExitCode.FAILED: "❌"}
_CUT_SHORT = "\nSome of this report is left out for size. The totals count every cell.\n"
_WHERE_ALL_ARE = "The HTML and JUnit reports have every one."
_MAX_NAMED = 8
_EXCERPT_LINES = 20
_MAX_ERRORS = 50
_MAX_TESTS_OF_ERROR = 25
_TRACEBACK_BYTES = 3000
_MAX_PARTS = 30
_MAX_STANDSTILLS = 8
_MAX_FRAMES = 12


@dataclass(frozen=True)
class _Section:
    # Each item is whole Markdown, so the section can end after any of them.
    items: Iterable[str]
    count: int
    opening: str = ""
    closing: str = ""
    # The most that it takes of the room that earlier sections left.
    share: float = 0.5

    def within(self, room: int) -> tuple[str, int]:
        """Return the text of as many items as fit, and how many do not."""
        room -= _size(self.opening + self._ending(self.count))
        kept = []
        for item in map(_escaped, self.items):
            room -= _size(item)
            if room < 0:
                break
            kept.append(item)
        left_out = self.count - len(kept)
        text = self.opening + "".join(kept) + self._ending(left_out)
        return text if kept else "", left_out

    def _ending(self, left_out: int) -> str:
        return (f"\n… and {left_out} more.\n" if left_out else "") + self.closing


def render(record: Record, invocation: Invocation, limit_bytes: int = LIMIT_BYTES) -> str:
    """Render the report. The verdict and totals are always whole; the rest is cut to fit."""
    parts = [_headline(record)]
    room = limit_bytes - _size(parts[0] + _CUT_SHORT)
    is_cut = False
    for section in _sections(record, invocation):
        text, left_out = section.within(int(room * section.share))
        parts.append(text)
        room -= _size(text)
        is_cut = is_cut or left_out > 0
    return "".join(parts) + (_CUT_SHORT if is_cut else "")


def _headline(record: Record) -> str:
    mark = _VERDICT_MARKS.get(record.verdict, "⚠️")
    totals = wording.totals(record) if record.cells else _code(wording.totals(record))
    if tests := failed_tests.totals(record):
        totals += f" · tests: {tests}"
    if device_minutes := wording.device_minutes(record):
        totals += f" · {device_minutes}"
    return _escaped(f"## {mark} matrixkit: {wording.verdict(record)}\n\n{totals}\n")


def _sections(record: Record, invocation: Invocation) -> Iterator[_Section]:
    points = [f"- **{finding}**\n" for finding in analysis.findings(record)]
    run_notes = [*wording.run_notes(record), *analysis.shared_axis_values(record)]
    points += [f"- {_code(text, 700)}\n" for text in run_notes]
    yield _Section(points, len(points), "\n")

    failures = analysis.failure_groups(record)
    columns = _head("Status", "Cell", "Fault", "Trend", "Owners", "Why")
    rows = map(_failure_row, failures)
    yield _Section(rows, len(failures), f"\n### What broke\n\n{columns}", share=0.8)

    blamed = culprits.blamed(record)
    columns = _head("Culprit", "Cells", "Evidence")
    rows = map(_culprit_row, blamed)
    yield _Section(rows, len(blamed), f"\n### Culprits\n\n{columns}")

    if errors := failed_tests.shared_errors(record.rows):
        opening = f"\n### Failed tests\n\n{failed_tests.headline(errors)}. {_WHERE_ALL_ARE}\n"
        yield _Section(_errors(record, errors[:_MAX_ERRORS]), len(errors), opening)

    grids = analysis.grids(record)
    yield _Section(map(_grid, grids), len(grids))

    notes = [note for cell, result in record.rows for note in _notes(cell, result)]
    yield _Section(notes, len(notes), "\n### Also of note\n\n", share=0.3)

    details = (_details(record, invocation, failure) for failure in failures)
    yield _Section(details, len(failures), "\n### Details\n", share=0.8)

    columns = _head("Status", "Cell", "Time", "Notes")
    opening = f"\n<details><summary>All cells</summary>\n\n{columns}"
    cells = map(_cell_row, record.all_results)
    yield _Section(cells, len(record.rows), opening, "\n</details>\n", share=0.95)

    yield _Section([_origin(record)], 1, "\n", share=1)


def _failure_row(failure: FailureGroup) -> str:
    outcome = failure.first.outcome
    why = [failure.reason, *analysis.whereabouts(failure.first)]
    return _row(
        _status(failure.first),
        _some([result.id for result in failure.results]),
        failure.fault + (f" ({_code(outcome.cause)})" if outcome.cause else ""),
        "**new**" if failure.trend == "new" else wording.TRENDS.get(failure.trend or "", ""),
        _some(failure.owners),
        " · ".join(_code(text, 160) for text in why if text),
    )


def _culprit_row(blamed: culprits.Blamed) -> str:
    culprit = _code(blamed.culprit) if blamed.culprit else "none found"
    return _row(culprit, _some(blamed.cell_ids), _code(blamed.reason, 500))


def _errors(record: Record, errors: Sequence[SharedError]) -> Iterator[str]:
    firsts = [error.first for error in errors]
    tracebacks = failed_tests.tracebacks(record, firsts, _TRACEBACK_BYTES)
    for error, first in zip(errors, firsts, strict=True):
        yield _error(record, error, tracebacks.get((first.cell.id, first.failure.name), ""))


def _error(record: Record, error: SharedError, traceback: str) -> str:
    shared = analysis.values_of_error(record, error.cell_ids)
    facts = {
        "at": _code(error.place),
        "cells": _some(error.cell_ids) + (f" ({_code(shared)})" if shared else ""),
        "tests": some(list(error.by_name), 3, _test_name),
    }
    text = f"\n**{', '.join([error.size, *error.tags])}:** {_code(error.message)}\n\n"
    text += "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
    rows = [
        _row(
            _test_name(name),
            some([hit.cell.id for hit in hits], 2, _code),
            ", ".join(failed_tests.tags([hit.failure for hit in hits])),
            _code(hits[0].failure.message, 120),
        )
        for name, hits in islice(error.by_name.items(), _MAX_TESTS_OF_ERROR)
    ]
    body = f"{_block(traceback.splitlines())}\n" if traceback else ""
    body += _head("Test", "Cells", "Trend", "Message") + "".join(rows)
    if rest := len(error.by_name) - len(rows):
        body += f"\n… and {counted(rest, 'more test')}.\n"
    return text + _folded("Traceback and tests" if traceback else "Tests", body)


def _grid(grid: analysis.Grid) -> str:
    rows = (
        _row(_code(name), *(_status(result) if result else "" for result in results))
        for name, results in grid.rows.items()
    )
    head = _head(_code(grid.axes), *map(_code, grid.columns))
    return f"\n### {_code(grid.suite)}\n\n{head}{''.join(rows)}"


def _notes(cell: Cell, result: Result) -> Iterator[str]:
    start = f"- {_code(result.id)}"
    reason = _code(result.outcome.reason or "")
    if result.trend == "fixed":
        yield f"{start} is fixed\n"
    if result.status is Status.FLAKY:
        yield f"{start} passed only on attempt {len(result.attempts)}: {reason}\n"
    if result.is_untested:
        yield f"{start} ran no test: {reason}\n"
    if result.tests and result.tests.flaky:
        names = some(result.tests.flaky, _MAX_NAMED, _test_name)
        yield f"{start} has tests that passed only when tried again: {names}\n"
    if result.is_excused:
        excuse = wording.facts(cell, result).get("quarantine")
        why = f" for {_code(excuse)}" if excuse else ""
        yield f"{start} failed in quarantine{why}: {reason}\n"
    for warning in result.warnings:
        yield f"{start} has a warning: {_code(warning)}\n"


def _details(record: Record, invocation: Invocation, failure: FailureGroup) -> str:
    first = failure.first
    facts = wording.facts(failure.cells[0], first)
    listed = "".join(f"- {name}: {_code(value, 700)}\n" for name, value in facts.items())
    commands = invocation.commands(record, first.id)
    text = f"\n#### {_status(first)} {_some([result.id for result in failure.results])}\n\n"
    text += f"{listed}\n{_block(commands.values(), 'sh')}"
    text += _parts(first) + _stacks(first)
    if lines := excerpts.excerpt(record, first, _EXCERPT_LINES):
        title = "Around the error" if first.outcome.excerpt else "End of the log"
        text += _folded(title, _block(lines))
    for view in inside.untold_parts(first)[:_MAX_NAMED]:
        if lines := excerpts.of_part(record, view.part, _EXCERPT_LINES):
            body = f"{_code(view.title)}\n\n{_block(lines)}"
            text += _folded(f"End of the log of a failed {view.kind}", body)
    return text


def _parts(result: Result) -> str:
    views = inside.parts(result)
    if len(views) > _MAX_PARTS:
        views = inside.red_parts(result)[:_MAX_PARTS]
    rows = [
        _row(_marked(view.status), _code(view.title), view.time, _code(view.reason, 160))
        for view in views
    ]
    return f"\n{_head('Status', 'Part', 'Time', 'Why')}{''.join(rows)}" if rows else ""


def _stacks(result: Result) -> str:
    found = inside.standstills(result)
    lines = []
    for each in found[:_MAX_STANDSTILLS]:
        lines.append(one_line(f"{each.who} at {each.place}"))
        lines += [f"    {one_line(frame)}" for frame in each.frames[:_MAX_FRAMES]]
    if rest := found[_MAX_STANDSTILLS:]:
        lines.append(f"and {counted(len(rest), 'more place')}")
    return f"\nWhen time ran out, innermost frame first:\n\n{_block(lines)}" if lines else ""


def _folded(title: str, body: str) -> str:
    """Fold Markdown under a title, which must be our own text."""
    return f"\n<details><summary>{title}</summary>\n\n{body}\n</details>\n"


def _cell_row(result: Result) -> str:
    notes = [wording.test_summary(result.tests)] if result.tests else []
    notes += [f"{name}={wording.number(value)}" for name, value in result.metrics.items()]
    if result.status in (Status.SKIPPED, *UNFINISHED) and result.outcome.reason:
        notes.append(result.outcome.reason)
    notes += wording.history_warnings(result)
    time = duration(result.seconds) if result.attempts else ""
    return _row(_status(result), _code(result.id), time, _some(notes))


def _origin(record: Record) -> str:
    parts = [f"Run {_code(record.plan.run_id)}"]
    if commit := record.plan.origin.commit:
        parts.append(f"commit {_code(commit[:12])}")
    if url := wording.web_address(record):
        parts.append(f"[CI run]({url})")
    return " · ".join(parts) + "\n"


def _status(result: Result) -> str:
    if result.is_excused:
        return f"🚧\N{NO-BREAK SPACE}{result.status.value} in quarantine"
    return _marked(result.status)


def _marked(status: Status) -> str:
    return f"{_MARKS[status]}\N{NO-BREAK SPACE}{status.value}"


def _test_name(name: str) -> str:
    return _code(failed_tests.short_name(name))


def _some(names: Sequence[str]) -> str:
    return some(names, _MAX_NAMED, _code)


def _head(*titles: str) -> str:
    return _row(*titles) + "|" + "---|" * len(titles) + "\n"


def _row(*cells: str) -> str:
    # A table's bars are found before its code spans are.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _code(text: str, limit: int = 300) -> str:
    line = _shorten_backticks(one_line(text, limit))
    if not line:
        return ""
    fence = _fence(line, 1)
    pad = " " if "`" in line else ""
    return f"{fence}{pad}{line}{pad}{fence}"


def _block(lines: Iterable[str], language: str = "text") -> str:
    text = _shorten_backticks(plain("\n".join(lines)))
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}\n"


def _shorten_backticks(text: str) -> str:
    # GitHub's parser does not take more than 80 backticks for the start of a span.
    return re.sub("`{40,}", "`" * 39 + "…", text)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _escaped(text: str) -> str:
    return wording.escape_commands(text, "{mark} ")


def _size(text: str) -> int:
    return len(text.encode())

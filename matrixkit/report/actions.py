"""Output for GitHub Actions: folded logs, annotations and the step summary."""

from __future__ import annotations

import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich.text import Text

from matrixkit.agent.log import tail
from matrixkit.model.cell import Cell
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line, plain, some
from matrixkit.record.record import Record
from matrixkit.report import analysis, failed_tests
from matrixkit.report.analysis import group_results
from matrixkit.report.failed_tests import SharedError
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show, writing_to

# GitHub shows this many annotations of a kind for one step.
_MAX_ANNOTATIONS = 10
_MAX_FOLDED_BYTES = 8 << 20
_MAX_BYTES_PER_LOG = 256 << 10
_MIN_SUMMARY_BYTES = 4096
# Only a path inside the project can be a file of the repository.
_FRAME = re.compile(r"(?![/<.])([^:]+):(\d+)(?: |$)")


class _Annotation(NamedTuple):
    title: str
    message: str
    file: str | None = None
    line: str | None = None


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextmanager
def commands_suspended() -> Iterator[None]:
    """Keep cells from issuing workflow commands. `##[error]` counts anywhere in a line."""
    if not in_actions():
        yield
        return
    token = secrets.token_hex(16)
    _print(f"::stop-commands::{token}")
    try:
        yield
    finally:
        _print(f"::{token}::")


def fold_logs(record: Record) -> None:
    groups = group_results(result for result in record.all_results if result.log)
    share = min(_MAX_BYTES_PER_LOG, _MAX_FOLDED_BYTES // max(1, len(groups)))
    for result, *_ in groups:
        log = record.file(result.log)
        if log is None or not log.is_file():
            continue
        # The status is only to lead the eye to the logs that matter.
        status = f" ({result.status.value})" if result.status.is_red else ""
        _print(f"::group::{_escape_data(f'log of {result.id}{status}')}")
        with commands_suspended():
            if log.stat().st_size > share:
                _print(f"(only the end is shown; the whole log is in the record, at {result.log})")
            _print(plain(tail(log, share).replace("\r\n", "\n").replace("\r", "\n")).rstrip("\n"))
        _print("::endgroup::")


def annotate(record: Record) -> None:
    red = [each for each in record.all_results if each.is_red or each.status is Status.MISSING]
    cells = {cell.id: cell for cell in record.cells}
    of_cells = [_of_cells(cells, group) for group in analysis.group_by_error(red)]
    shared = failed_tests.shared_errors(row for row in record.rows if row[1].is_red)
    of_tests = list(map(_of_tests, shared))
    # Neither kind may crowd out the other.
    half = _MAX_ANNOTATIONS // 2
    errors = [*of_cells[:half], *of_tests[:half], *of_cells[half:], *of_tests[half:]]
    warnings = [
        _Annotation(f"{each.id}: skipped ({each.outcome.cause})", each.outcome.reason or "")
        for each in analysis.untested(record)
    ]
    warnings += [_Annotation(r.id, text) for r in record.all_results for text in r.warnings]
    for kind, found in (("error", errors), ("warning", warnings)):
        if len(found) > _MAX_ANNOTATIONS:
            rest = len(found) - _MAX_ANNOTATIONS + 1
            found = [*found[: _MAX_ANNOTATIONS - 1], _Annotation("matrixkit", f"and {rest} more")]
        for each in found:
            given = {"file": each.file, "line": each.line, "title": each.title}
            properties = ",".join(f"{k}={_escape_property(v)}" for k, v in given.items() if v)
            _print(f"::{kind} {properties}::{_escape_data(each.message)}")


def _of_cells(by_id: dict[str, Cell], group: list[Result]) -> _Annotation:
    first, *others = group
    cells = [by_id[result.id] for result in group]
    more = f" and {len(others)} more" if others else ""
    cause = f" ({first.outcome.cause})" if first.outcome.cause else ""
    title = f"{first.id}{more}: {first.status.value}{cause}"
    said = [analysis.reason_of(group), *analysis.whereabouts(first)]
    # A failed test's own annotation marks its line.
    place = () if failed_tests.is_explained_by_tests(first) else _place(first.outcome.frame)
    owners = dict.fromkeys(owner for cell in cells for owner in cell.settings.owners)
    message = "; ".join(said) + (f" Owners: {', '.join(owners)}" if owners else "")
    if place:
        return _Annotation(title, message, *place)
    return _Annotation(title, message, None if others else cells[0].path)


def _of_tests(error: SharedError) -> _Annotation:
    title = ", ".join([error.size, *error.tags])
    names = some(list(error.by_name), 3, failed_tests.short_name)
    said = [one_line(error.message), error.place, names, f"in {some(error.cell_ids, 3)}"]
    return _Annotation(title, "; ".join(filter(None, said)), *_place(error.first.failure.frame))


def _place(frame: str | None) -> tuple[str, ...]:
    """Return a frame's file and line, or nothing."""
    match = _FRAME.match(frame or "")
    return match.groups() if match else ()


def add_step_summary(record: Record, invocation: Invocation) -> None:
    from matrixkit.report import markdown

    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    try:
        with open(path, "ab") as file:
            room = markdown.LIMIT_BYTES - file.tell()
            if room >= _MIN_SUMMARY_BYTES:
                page = markdown.render(record, invocation, limit_bytes=room)
                file.write(f"\n{page}".encode(errors="replace"))
    except OSError as error:
        show([Text(f"matrixkit: cannot write the step summary: {error.strerror}")], sys.stderr)


def _escape_data(text: str) -> str:
    return one_line(text, 1000).replace("%", "%25").replace("##[", "## [")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")


def _print(line: str) -> None:
    with writing_to(sys.stdout):
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))

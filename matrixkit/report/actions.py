"""Output for GitHub Actions: folded logs, annotations and the step summary."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from matrixkit.agent.log import tail
from matrixkit.model.result import Status
from matrixkit.model.text import one_line, plain
from matrixkit.record.record import Record
from matrixkit.report.analysis import group_results
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show, writing_to

# GitHub shows this many annotations of a kind for one step.
_MAX_ANNOTATIONS = 10
_MAX_FOLDED_BYTES = 8 << 20
_MAX_BYTES_PER_LOG = 256 << 10
_MIN_SUMMARY_BYTES = 4096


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
        _print(f"::group::{_escape_data(f'{result.status.value} {result.id}')}")
        with commands_suspended():
            if log.stat().st_size > share:
                _print(f"(only the end is shown; the whole log is in the record, at {result.log})")
            _print(plain(tail(log, share).replace("\r\n", "\n").replace("\r", "\n")).rstrip("\n"))
        _print("::endgroup::")


def annotate(record: Record) -> None:
    cells = {cell.id: cell for cell in record.cells}
    red = [each for each in record.all_results if each.is_red or each.status is Status.MISSING]
    errors = []
    for first, *others in group_results(red):
        cell = cells[first.id]
        more = f" and {len(others)} more" if others else ""
        cause = f" ({first.outcome.cause})" if first.outcome.cause else ""
        owners = f" Owners: {', '.join(cell.settings.owners)}" if cell.settings.owners else ""
        title = f"{first.id}{more}: {first.status.value}{cause}"
        errors.append((title, None if others else cell.path, f"{first.outcome.reason}{owners}"))
    warnings = [(each.id, None, text) for each in record.all_results for text in each.warnings]
    for kind, found in (("error", errors), ("warning", warnings)):
        if len(found) > _MAX_ANNOTATIONS:
            rest = len(found) - _MAX_ANNOTATIONS + 1
            found = [*found[: _MAX_ANNOTATIONS - 1], ("matrixkit", None, f"and {rest} more")]
        for title, file, message in found:
            place = f"file={_escape_property(file)}," if file else ""
            _print(f"::{kind} {place}title={_escape_property(title)}::{_escape_data(message)}")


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

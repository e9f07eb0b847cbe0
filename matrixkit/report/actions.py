"""GitHub Actions: folded logs and annotations, with cells unable to issue workflow commands."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from matrixkit.agent.log import tail
from matrixkit.model.cell import Cell
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import wording
from matrixkit.report.terminal import writing_to

# GitHub shows this many annotations of a kind for one step.
_MOST_ANNOTATIONS = 10
_MOST_FOLDED_BYTES = 8 << 20
_MOST_BYTES_PER_LOG = 256 << 10


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextmanager
def commands_suspended() -> Iterator[None]:
    """For standard output. No prefix would do: `##[error]` counts anywhere in a line."""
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
    groups = wording.grouped([result for _, result in record.rows if result.log])
    share = min(_MOST_BYTES_PER_LOG, _MOST_FOLDED_BYTES // max(1, len(groups)))
    for result, *_ in groups:
        if (log := record.file(result.log)) is None or not log.is_file():
            continue
        _print(f"::group::{_data(f'{result.status.value} {result.id}')}")
        with commands_suspended():
            if log.stat().st_size > share:
                _print(f"(only the end is shown; the whole log is in the record, at {result.log})")
            _print(plain(tail(log, share).replace("\r\n", "\n").replace("\r", "\n")).rstrip("\n"))
        _print("::endgroup::")


def annotate(record: Record) -> None:
    cells = {cell.id: cell for cell in record.cells}
    red = [r for _, r in record.rows if r.is_red or r.status is Status.MISSING]
    errors = [_error(cells[group[0].id], group) for group in wording.grouped(red)]
    warnings = [(r.id, None, text) for _, r in record.rows for text in r.warnings]
    for kind, found in (("error", errors), ("warning", warnings)):
        if len(found) > _MOST_ANNOTATIONS:
            rest = len(found) - _MOST_ANNOTATIONS + 1
            found = [*found[: _MOST_ANNOTATIONS - 1], ("matrixkit", None, f"and {rest} more")]
        for title, file, message in found:
            place = f"file={_property(file)}," if file else ""
            _print(f"::{kind} {place}title={_property(title)}::{_data(message)}")


def _error(cell: Cell, group: list[Result]) -> tuple[str, str | None, str]:
    first = group[0]
    others = f" and {len(group) - 1} more" if len(group) > 1 else ""
    cause = f" ({first.outcome.cause})" if first.outcome.cause else ""
    owners = f" Owners: {', '.join(cell.settings.owners)}" if cell.settings.owners else ""
    title = f"{first.id}{others}: {first.status.value}{cause}"
    return title, None if others else cell.path, f"{first.outcome.reason}{owners}"


def _data(text: str) -> str:
    return one_line(text, 1000).replace("%", "%25").replace("##[", "## [")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def _print(line: str) -> None:
    with writing_to(sys.stdout):
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))

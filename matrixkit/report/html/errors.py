"""The failed tests as the page shows them, within a size that a browser opens quickly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from matrixkit.model.testcases import Failure
from matrixkit.record.record import Record
from matrixkit.report import analysis, failed_tests
from matrixkit.report.failed_tests import Hit, SharedError

_MAX_ERRORS = 500
_MAX_ROWS = 3000
_TRACEBACK_BYTES = 6_000_000


@dataclass(frozen=True)
class ErrorView:
    anchor: str
    error: SharedError
    shared_values: str | None
    rows: list[Hit]


@dataclass(frozen=True)
class Link:
    """From a cell to an error, with the tests that the error hit in that cell."""

    anchor: str
    failures: list[Failure]


class ErrorViews:
    def __init__(self, record: Record) -> None:
        errors = failed_tests.shared_errors(record.rows)
        self.headline = failed_tests.headline(errors)
        self.left_out = len(errors[_MAX_ERRORS:])
        self.shown: list[ErrorView] = []
        self.of_cell: dict[str, list[Link]] = defaultdict(list)
        most_rows = fair_share([len(error.hits) for error in errors[:_MAX_ERRORS]], _MAX_ROWS)
        for number, error in enumerate(errors[:_MAX_ERRORS], 1):
            rows = list(chain.from_iterable(error.by_name.values()))[:most_rows]
            shared_values = analysis.values_of_error(record, error.cell_ids)
            self.shown.append(ErrorView(f"error-{number}", error, shared_values, rows))
            self._link_cells(self.shown[-1])
        hits = [hit for view in self.shown for hit in view.rows]
        room = _TRACEBACK_BYTES // max(1, len(hits))
        self._tracebacks = failed_tests.tracebacks(record, hits, room)

    def traceback(self, hit: Hit) -> str:
        return self._tracebacks.get((hit.cell.id, hit.failure.name), "")

    def _link_cells(self, view: ErrorView) -> None:
        by_cell = defaultdict(list)
        for hit in view.error.hits:
            by_cell[hit.cell.id].append(hit.failure)
        for cell_id, failures in by_cell.items():
            self.of_cell[cell_id].append(Link(view.anchor, failures))


def fair_share(sizes: Sequence[int], total: int) -> int:
    """Return the most that each may keep for all to fit. Small ones leave more to the large."""
    for number, size in enumerate(sorted(sizes)):
        share = total // (len(sizes) - number)
        if size > share:
            return share
        total -= size
    return max(sizes, default=0)

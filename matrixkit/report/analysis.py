"""Patterns in a run's results: grids, causes, and the axis value that failures share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matrixkit.model.cell import Cell
from matrixkit.model.result import Result
from matrixkit.record.record import Record

Row = tuple[Cell, Result]
_MOST_COLUMNS = 12


@dataclass(frozen=True)
class Grid:
    """A suite's last axis across, and all that comes before it in the id down the side."""

    suite: str
    # Such as `engine × topology`.
    axes: str
    columns: list[str]
    # None where the matrix has no such cell, or it was not selected.
    rows: dict[str, list[Result | None]]


def grids(record: Record) -> list[Grid]:
    by_shape: dict[tuple[str, tuple[str, ...]], list[Row]] = defaultdict(list)
    for cell, result in record.rows:
        if len(cell.matrix) + bool(cell.path) > 1:
            by_shape[cell.suite, tuple(cell.matrix)].append((cell, result))
    found = (_grid(suite, axes, rows) for (suite, axes), rows in by_shape.items() if len(rows) > 1)
    return [grid for grid in found if grid]


def _grid(suite: str, axes: tuple[str, ...], rows: Sequence[Row]) -> Grid | None:
    lines: dict[str, dict[str, Result]] = defaultdict(dict)
    for cell, result in rows:
        column = cell.matrix[axes[-1]]
        lines[cell.id[len(suite) + 1 : -len(column) - 1]][column] = result
    # The fullest row first, as an exclusion would otherwise reorder the columns.
    fullest = sorted(lines.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for line in fullest for column in line))
    if len(columns) > _MOST_COLUMNS:
        return None
    names = (*(["path"] if rows[0][0].path else []), *axes)
    table = {name: [line.get(column) for column in columns] for name, line in lines.items()}
    return Grid(suite, " × ".join(names), columns, table)


def by_cause(record: Record) -> dict[str, list[Result]]:
    """The red cells, with the commonest cause first. Quarantined failures are not among them."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for _, result in record.rows:
        if result.is_red:
            groups[result.outcome.cause or result.status.value].append(result)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def explanations(record: Record) -> list[str]:
    """For each suite, the axis value that all of its failures have, if that says anything."""
    suites: dict[str, list[Row]] = defaultdict(list)
    for cell, result in record.rows:
        if result.status.is_pass or (result.status.is_failure and not result.is_excused):
            suites[cell.suite].append((cell, result))
    failing = {s: rows for s, rows in suites.items() if any(r.status.is_failure for _, r in rows)}
    return [
        (f"{suite}: " if len(failing) > 1 else "") + text
        for suite, rows in failing.items()
        for text in _shared_values(rows)
    ]


def _shared_values(rows: Sequence[Row]) -> Iterator[str]:
    failed = [cell.matrix for cell, result in rows if result.status.is_failure]
    passed = [cell.matrix for cell, result in rows if result.status.is_pass]
    if len(failed) < 2:
        return
    shared = [(a, v) for a, v in failed[0].items() if all(other.get(a) == v for other in failed)]
    # It explains nothing unless cells with another value passed.
    telling = [(a, v) for a, v in shared if any(other.get(a, v) != v for other in passed)]
    if not telling:
        return
    values = " and ".join(f"{axis}={value}" for axis, value in telling)
    spared = sum(all(other.get(a) == v for a, v in telling) for other in passed)
    if spared <= len(failed):
        though = f" ({spared} with it passed)" if spared else ""
        yield f"all {len(failed)} failures have {values}{though}"

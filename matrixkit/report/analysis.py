"""Finds patterns in a run's results: groups of failures, grids, and shared axis values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from matrixkit.judge.golden_file import accept_command
from matrixkit.model.cell import Cell
from matrixkit.model.result import UNFINISHED, Result, Status
from matrixkit.model.text import counted
from matrixkit.record.record import Record
from matrixkit.report import failed_tests, inside, wording
from matrixkit.report.signature import signature

Row = tuple[Cell, Result]
Fault = Literal["code", "machine", "stopped"]
# In the order in which reports list them.
_FAULTS: dict[Fault, str] = {
    "code": "failed in the code",
    "machine": "got no result from the machine",
    "stopped": "did not get to finish",
}
_MAX_COLUMNS = 12
_MAX_ACCEPTED = 12


def fault(result: Result) -> Fault | None:
    """Return why this cell keeps the run from being green, if it does."""
    if result.status.is_failure:
        return None if result.is_excused else "code"
    if result.status in (Status.ERROR, Status.MISSING):
        return "machine"
    return "stopped" if result.status is Status.CANCELLED else None


class FailureGroup(Struct, frozen=True):
    """One cell that is not green, or several that one error hit."""

    fault: Fault
    cells: list[Cell]
    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def reason(self) -> str:
        return reason_of(self.results)

    @property
    def owners(self) -> list[str]:
        return list(dict.fromkeys(owner for cell in self.cells for owner in cell.settings.owners))

    @property
    def trend(self) -> str | None:
        trends = {result.trend for result in self.results}
        return "new" if "new" in trends else self.first.trend


def group_results(results: Iterable[Result]) -> list[list[Result]]:
    """Group the cells that one fault kept from starting. Each other cell is a group of one."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        has_run = result.attempts and result.status is not Status.CANCELLED
        key = result.id if has_run else (result.outcome, result.setup_log)
        groups[key].append(result)
    return list(groups.values())


def error_key(result: Result) -> Hashable | None:
    """Return what the cells that one error hit have in common, if this cell's error is known."""
    outcome = result.outcome
    untold = tuple((view.title, signature(view.reason)) for view in inside.untold_parts(result))
    fix = outcome.fix and outcome.fix.replace(accept_command([result.id]), "")
    ending = (outcome.status, outcome.cause, fix, result.is_excused, untold)
    if failed_tests.is_explained_by_tests(result):
        return ending
    if not outcome.detail:
        return None
    places = frozenset(each.place for each in inside.main_standstills(result))
    said = tuple(map(signature, [outcome.detail, *failed_tests.further_faults(result)]))
    return (*ending, said, outcome.exit_code, outcome.frame, places)


def group_by_error(results: Iterable[Result]) -> list[list[Result]]:
    """Group the cells that one error hit, with the newly red first in each group."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for group in group_results(results):
        groups[error_key(group[0]) or group[0].id] += group
    return [sorted(group, key=lambda each: each.trend != "new") for group in groups.values()]


def reason_of(group: Sequence[Result]) -> str:
    """Return the first cell's reason, unless each cell has failed tests of its own."""
    first = group[0]
    if len(group) == 1 or not failed_tests.is_explained_by_tests(first):
        return _without_stacks(first)
    return wording.test_summary(failed_tests.together(group))


def fix_of(group: Sequence[Result]) -> str:
    """Return the first cell's fix. One that accepts its values takes the others' too, if few."""
    named = [each.id for each in (group if len(group) <= _MAX_ACCEPTED else group[:1])]
    fix = group[0].outcome.fix or ""
    return fix.replace(accept_command(named[:1]), accept_command(named))


def other_points(group: Sequence[Result]) -> list[str]:
    """Say where the other cells' metrics are off, as the first one's reason cannot."""
    first, *others = group
    if first.outcome.cause != "metric":
        return []
    lead = f"{first.outcome.detail}: "
    own = (each for each in others if each.outcome.reason != first.outcome.reason)
    return [f"{each.id}: {each.outcome.reason_without_worker.removeprefix(lead)}" for each in own]


def _without_stacks(result: Result) -> str:
    """Take out of a timeout's reason the stacks, which reports show by themselves."""
    endings = tuple(f" at {each.own_frame}" for each in inside.standstills(result))
    first, *others = (result.outcome.reason or "").split("; ")
    return "; ".join([first, *(phrase for phrase in others if not phrase.endswith(endings))])


def whereabouts(result: Result) -> list[str]:
    """Return phrases for what the reason leaves out: stacks, frame, command and other red parts."""
    found = [f"{each.who} at {each.place}" for each in inside.main_standstills(result)[:3]]
    if not failed_tests.is_explained_by_tests(result):
        found += [f"{name}: {value}" for name, value in wording.places(result.outcome).items()]
    return found + [f"{view.title}: {view.reason}" for view in inside.untold_parts(result)[:3]]


def is_newly_red(result: Result) -> bool:
    """Whether the cell, or one of its tests, has just begun to fail."""
    failures = failed_tests.failures_of(result)
    return result.trend == "new" or any(failure.trend == "new" for failure in failures)


def untested(record: Record) -> list[Result]:
    return [each for each in record.all_results if each.is_untested]


def failure_groups(record: Record) -> list[FailureGroup]:
    """Return the code's faults before the machine's, and new ones before old."""
    cells = {cell.id: cell for cell in record.cells}
    found = []
    for kind in _FAULTS:
        groups = group_by_error(each for each in record.all_results if fault(each) == kind)
        failures = [FailureGroup(kind, [cells[each.id] for each in g], g) for g in groups]
        found += sorted(failures, key=lambda failure: failure.trend != "new")
    return found


def findings(record: Record) -> list[str]:
    """Return a phrase for each kind of fault, such as `3 cells failed in the code (2 new)`."""
    found = []
    for kind, phrase in _FAULTS.items():
        trends = Counter(result.trend for result in record.all_results if fault(result) == kind)
        if trends:
            new = f" ({trends['new']} new)" if trends["new"] else ""
            found.append(f"{counted(trends.total(), 'cell')} {phrase}{new}")
    if unfinished := sum(result.status in UNFINISHED for result in record.all_results):
        found.append(f"{counted(unfinished, 'cell')} not finished yet")
    if skipped := untested(record):
        found.append(f"{counted(len(skipped), 'cell')} ran, but skipped every test")
    if fixed := sum(result.trend == "fixed" for result in record.all_results):
        found.append(f"{counted(fixed, 'cell')} fixed")
    return found


class Grid(Struct, frozen=True):
    """A suite's last axis across, and all that comes before it in the id down the side."""

    suite: str
    # Such as `engine × topology`.
    axes: str
    columns: list[str]
    # None where the matrix has no such cell, or it was not selected.
    rows: dict[str, list[Result | None]]


def grids(record: Record) -> list[Grid]:
    """Return a grid for each suite that has at least two dimensions, and is not too wide."""
    by_shape: dict[tuple[str, tuple[str, ...]], list[Row]] = defaultdict(list)
    for cell, result in record.rows:
        if len(cell.matrix) + bool(cell.path) > 1:
            by_shape[cell.suite, tuple(cell.matrix)].append((cell, result))
    found = (_grid(suite, axes, rows) for (suite, axes), rows in by_shape.items() if len(rows) > 1)
    return [grid for grid in found if len(grid.columns) <= _MAX_COLUMNS]


def _grid(suite: str, axes: tuple[str, ...], rows: Sequence[Row]) -> Grid:
    lines: dict[str, dict[str, Result]] = defaultdict(dict)
    for cell, result in rows:
        column = cell.matrix[axes[-1]]
        name = cell.id[len(suite) + 1 : -len(column) - 1]
        lines[name][column] = result
    # The fullest row first, as an exclusion would otherwise reorder the columns.
    fullest = sorted(lines.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for line in fullest for column in line))
    first_cell, _ = rows[0]
    names = ("path", *axes) if first_cell.path else axes
    table = {name: [line.get(column) for column in columns] for name, line in lines.items()}
    return Grid(suite, " × ".join(names), columns, table)


def by_cause(record: Record) -> dict[str, list[Result]]:
    """Group the red cells, with the commonest cause first. Quarantined failures are left out."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in record.all_results:
        if result.is_red:
            groups[result.outcome.cause or result.status.value].append(result)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def shared_axis_values(record: Record) -> list[str]:
    """For each suite, name the axis values that all of its failures have, if that says anything."""
    passed: dict[str, list[Cell]] = defaultdict(list)
    failed: dict[str, list[Cell]] = defaultdict(list)
    for cell, result in record.rows:
        if result.status.is_pass:
            passed[cell.suite].append(cell)
        elif fault(result) == "code":
            failed[cell.suite].append(cell)
    sentences = []
    for suite, failures in failed.items():
        if text := _shared_values(failures, passed[suite]):
            sentences.append(f"{suite}: {text}" if len(failed) > 1 else text)
    return sentences


def values_of_error(record: Record, cell_ids: Sequence[str]) -> str | None:
    """Name the axis values that set an error's cells apart from the suite's others that ran."""
    wanted = set(cell_ids)
    hit = [cell for cell in record.cells if cell.id in wanted]
    if len({cell.suite for cell in hit}) > 1:
        return None
    tested = (cell for cell, result in record.rows if result.tests and result.status.judges_code)
    spared = [cell for cell in tested if cell.suite == hit[0].suite and cell.id not in wanted]
    shared = _distinguishing_values(hit, spared)
    if len(hit) < 2 or not shared or any(shared.items() <= c.matrix.items() for c in spared):
        return None
    return f"all with {_as_words(shared)}"


def _shared_values(failed: Sequence[Cell], passed: Sequence[Cell]) -> str | None:
    shared = _distinguishing_values(failed, passed)
    passed_with_it = sum(shared.items() <= cell.matrix.items() for cell in passed)
    if len(failed) < 2 or not shared or passed_with_it > len(failed):
        return None
    exceptions = f" ({passed_with_it} with it passed)" if passed_with_it else ""
    return f"all {len(failed)} failures have {_as_words(shared)}{exceptions}"


def _distinguishing_values(failed: Sequence[Cell], passed: Sequence[Cell]) -> dict[str, str]:
    shared = {}
    for axis, value in failed[0].matrix.items():
        all_failures_have_it = all(cell.matrix.get(axis) == value for cell in failed)
        another_value_passed = any(cell.matrix.get(axis, value) != value for cell in passed)
        if all_failures_have_it and another_value_passed:
            shared[axis] = value
    return shared


def _as_words(values: dict[str, str]) -> str:
    return " and ".join(f"{axis}={value}" for axis, value in values.items())

"""A run as reports see it, and its verdict."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import structs

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.result import PAST_RUNS, UNANSWERED, Outcome, Result, Status, trend
from matrixkit.record.case_history import with_test_trends
from matrixkit.record.format import END_FILE, End, Plan, StoredResult, load, result_file
from matrixkit.record.progress import Progress, is_held
from matrixkit.record.unfinished import unfinished_outcomes
from matrixkit.source.record_files import PLAN_FILE

_MISSING = Outcome(status=Status.MISSING, reason="planned, but no result came back")


@dataclass(frozen=True)
class Record:
    folder: Path
    plan: Plan
    # The cells that the verdict is about.
    cells: tuple[Cell, ...]
    results: dict[str, Result]
    # None for a run that was killed or is still going.
    end: End | None
    # Why it does not show how things stand now: a later run has left no record.
    outdated: str | None = None
    # Whether that keeps it from giving a verdict.
    must_be_current: bool = False
    is_live: bool = False
    # In a live run: the cells that are running or waiting.
    unfinished: dict[str, Outcome] = field(default_factory=dict)
    # The folders of the shards that it was merged from.
    parts: tuple[Path, ...] = ()

    @property
    def state(self) -> Literal["running", "finished", "killed"]:
        if self.is_live:
            return "running"
        return "finished" if self.end else "killed"

    @cached_property
    def rows(self) -> list[tuple[Cell, Result]]:
        """Every cell, in the plan's order."""
        return [(cell, self.results.get(cell.id) or self._stand_in(cell)) for cell in self.cells]

    def _stand_in(self, cell: Cell) -> Result:
        return Result(id=cell.id, outcome=self.unfinished.get(cell.id, _MISSING))

    @cached_property
    def all_results(self) -> list[Result]:
        """Each cell's result, in the plan's order. Unlike `results`, it has the missing ones."""
        return [result for _, result in self.rows]

    @cached_property
    def asked_for(self) -> list[Result]:
        """Those results, without the cells that were selected only because others need them."""
        only_needed = set(self.plan.only_needed)
        return [result for result in self.all_results if result.id not in only_needed]

    @cached_property
    def totals(self) -> dict[Status, int]:
        counts = Counter(result.status for result in self.all_results)
        return {status: counts[status] for status in Status if counts[status]}

    @cached_property
    def verdict(self) -> ExitCode:
        if self.is_live or (self.outdated and self.must_be_current):
            return ExitCode.NO_VERDICT
        if self.end and self.end.interrupted:
            return ExitCode.INTERRUPTED
        results = self.all_results
        if any(result.status.is_failure and not result.is_excused for result in results):
            return ExitCode.FAILED
        if self.end is None or self.end.fault:
            return ExitCode.NO_VERDICT
        if not results:
            return ExitCode.GREEN if self.plan.empty_because else ExitCode.NO_VERDICT
        if any(result.status in (Status.ERROR, *UNANSWERED) for result in results):
            return ExitCode.NO_VERDICT
        proven = any(result.status.is_pass and not result.quarantined for result in self.asked_for)
        return ExitCode.GREEN if proven else ExitCode.NO_VERDICT

    @property
    def timings(self) -> dict[str, float]:
        ran = (r for r in self.results.values() if r.status.judges_code)
        return {result.id: result.attempts[-1].seconds for result in ran if result.attempts}

    def file(self, relative: str | None) -> Path | None:
        """Return the path of a log or artifacts folder, unless it lies outside the record."""
        if relative is None or "\0" in relative:
            return None
        path = self.folder / relative
        return path if path.resolve().is_relative_to(self.folder.resolve()) else None

    def against(self, earlier: Record) -> Record:
        """Take each cell's history from that run, and not from the machines that ran this one."""
        results = {}
        for cell_id, result in self.results.items():
            before = earlier.results.get(cell_id)
            past = before.history[-PAST_RUNS:] if before else ()
            found = trend(result.status, past[-1].status if past else None)
            compared = structs.replace(result, trend=found, past=past)
            results[cell_id] = with_test_trends(compared, self.file)
        return replace(self, results=results)


def read_plan(folder: Path) -> Plan | None:
    return load(folder / PLAN_FILE, Plan)


def read_record(folder: Path, only: str | None = None) -> Record:
    """Read one record, or `only` one cell of it. Cells of its other shards are missing."""
    plan = read_plan(folder)
    if plan is None:
        raise UsageError(
            f"{folder / PLAN_FILE} is absent, cut short or not a plan",
            "name a whole record folder, or copy it again",
        )
    # The lock before the end, and that before the results, as the run may end meanwhile.
    was_held = is_held(folder)
    end = load(folder / END_FILE, End)
    is_live = was_held and end is None
    own = [cell.id for cell in plan.own_cells if only in (None, cell.id)]
    results = {each: result for each in own if (result := read_result(folder, plan, each))}
    unfinished = {}
    if is_live:
        pending = (each for each in own if each not in results)
        unfinished = unfinished_outcomes(Progress(folder).refresh(), pending)
    cells = tuple(cell for cell in plan.cells if plan.runner in (None, cell.runner))
    cells = tuple(cell for cell in cells if only in (None, cell.id))
    return Record(folder, plan, cells, results, end, is_live=is_live, unfinished=unfinished)


def read_result(folder: Path, plan: Plan, cell_id: str) -> Result | None:
    stored = load(folder / result_file(cell_id), StoredResult)
    if stored and stored.run_id == plan.run_id and stored.result.id == cell_id:
        return stored.result
    return None

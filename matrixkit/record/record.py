"""A run as reports see it, and its verdict."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.result import Outcome, Result, Status
from matrixkit.record.format import END_FILE, End, Plan, StoredResult, load, result_file
from matrixkit.source.listing import PLAN_FILE

_MISSING = Outcome(status=Status.MISSING, reason="planned, but no result came back")


@dataclass(frozen=True)
class Record:
    folder: Path
    plan: Plan
    results: dict[str, Result]
    # None for a run that was killed or is still going.
    end: End | None

    @property
    def rows(self) -> list[tuple[Cell, Result]]:
        """Every planned cell, in the plan's order."""
        return [
            (cell, self.results.get(cell.id) or Result(id=cell.id, outcome=_MISSING))
            for cell in self.plan.cells
        ]

    @property
    def totals(self) -> dict[Status, int]:
        counts = Counter(result.status for _, result in self.rows)
        return {status: counts[status] for status in Status if counts[status]}

    @property
    def verdict(self) -> ExitCode:
        if self.end and self.end.interrupted:
            return ExitCode.INTERRUPTED
        statuses = set(self.totals)
        if any(status.is_failure for status in statuses):
            return ExitCode.FAILED
        ran = statuses - {Status.SKIPPED}
        if not ran or not all(status.is_pass for status in ran) or (self.end and self.end.fault):
            return ExitCode.NO_VERDICT
        return ExitCode.GREEN

    def file(self, relative: str | None) -> Path | None:
        """A log or artifacts folder. A record from elsewhere cannot point outside itself."""
        if relative is None:
            return None
        path = self.folder / relative
        return path if path.resolve().is_relative_to(self.folder.resolve()) else None


def read_plan(folder: Path) -> Plan | None:
    return load(folder / PLAN_FILE, Plan)


def read_record(folder: Path) -> Record:
    if (plan := read_plan(folder)) is None:
        raise UsageError(
            f"{folder / PLAN_FILE} is absent, cut short or not a plan",
            "name a whole record folder, or copy it again",
        )
    results = {}
    for cell in plan.cells:
        stored = load(folder / result_file(cell.id), StoredResult)
        if stored and stored.run_id == plan.run_id and stored.result.id == cell.id:
            results[cell.id] = stored.result
    return Record(folder, plan, results, load(folder / END_FILE, End))

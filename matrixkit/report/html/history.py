"""The grid of cells by past runs."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from matrixkit.model.result import Past, Result, RunStamp, Status
from matrixkit.record.record import Record

_MAX_COLUMNS = 20
_MAX_ROWS = 2000
_TIME_IN_ID = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d-\w+")


@dataclass
class Column:
    """One run, or all the shards of one."""

    run_id: str
    stamp: RunStamp
    # By cell.
    results: dict[str, Past] = field(default_factory=dict)

    @property
    def day(self) -> str:
        time = _TIME_IN_ID.fullmatch(self.run_id)
        return time.expand(r"\2-\3") if time else ""

    @property
    def minute(self) -> str:
        time = _TIME_IN_ID.fullmatch(self.run_id)
        return time.expand(r"\4:\5") if time else ""

    @property
    def title(self) -> str:
        time = _TIME_IN_ID.fullmatch(self.run_id)
        when = time.expand(r"\1-\2-\3 \4:\5 UTC") if time else f"run {self.run_id}"
        if not self.stamp.commit:
            return when
        return f"{when}, commit {self.stamp.commit}{' with edits' if self.stamp.edited else ''}"


@dataclass(frozen=True)
class HistoryGrid:
    # Oldest first.
    columns: list[Column]
    now: Column
    # Those with the most to say come first.
    rows: list[Result]
    left_out: int


def history_grid(record: Record) -> HistoryGrid | None:
    columns = _columns(record)[-_MAX_COLUMNS:]
    if not columns:
        return None
    rows = sorted(record.all_results, key=_sort_key)
    now = Column(record.plan.run_id, record.plan.stamp)
    return HistoryGrid(columns, now, rows[:_MAX_ROWS], len(rows[_MAX_ROWS:]))


def _columns(record: Record) -> list[Column]:
    runs: defaultdict[str, dict[str, Past]] = defaultdict(dict)
    for result in record.all_results:
        for past in result.past:
            runs[past.run_id][result.id] = past
    columns: list[Column] = []
    latest_of_batch: dict[str | None, Column] = {}
    for run_id, results in sorted(runs.items()):
        stamp = next(iter(results.values())).stamp or RunStamp()
        column = latest_of_batch.get(stamp.batch) if stamp.batch else None
        # A cell that it has already shows that the same shards were run again.
        if column is None or column.results.keys() & results.keys():
            column = latest_of_batch[stamp.batch] = Column(run_id, stamp)
            columns.append(column)
        column.results.update(results)
    return columns


def _sort_key(result: Result) -> tuple[bool, bool, int]:
    statuses = [each.status for each in result.history]
    changes = sum(before is not after for before, after in pairwise(statuses))
    is_clean = all(status is Status.PASSED for status in statuses)
    return not result.status.is_red, is_clean, -changes

"""How each cell has fared in earlier runs. It outlasts the records that it is made from."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from statistics import median

from msgspec.structs import replace

from matrixkit.model.errors import UsageError
from matrixkit.model.result import PAST_RUNS, UNANSWERED, Past, Result, RunStamp, trend
from matrixkit.record import format as files
from matrixkit.record.format import FORMAT, Versioned
from matrixkit.record.record import Record, read_record
from matrixkit.record.store import RunStore

_FILE = "history.json"
_MAX_ENTRIES = 20


class Entry(Past, frozen=True, kw_only=True):
    runtime: str | None = None
    snapshot: str | None = None


class _Stored(Versioned, frozen=True, kw_only=True):
    runs: tuple[str, ...]
    cells: dict[str, list[Entry]]
    # For each cell that was cancelled or missing and has had no result since, the run's id.
    unanswered: dict[str, str] = {}


class History:
    """Each cell's recent results. If two runs save at once, the next reader fills the gap."""

    def __init__(self, store: RunStore, latest: Record | None = None) -> None:
        self._store = store
        empty = _Stored(format=FORMAT, runs=(), cells={})
        stored = files.load(store.state / _FILE, _Stored) or empty
        self._runs = set(stored.runs)
        self._cells = stored.cells
        self._unanswered = stored.unanswered
        if latest:
            self.add(latest)
        for run_id in store.ids():
            if run_id not in self._runs and not store.is_live(run_id):
                with suppress(UsageError):
                    if folder := store.folder(run_id):
                        self.add(read_record(folder))

    def add(self, record: Record) -> None:
        run_id = record.plan.run_id
        self._runs.add(run_id)
        if record.plan.is_one_off:
            return
        self._track_unanswered(record)
        for result in record.results.values():
            if result.status.is_pass or result.status.is_red:
                self._add_result(result, run_id, record.plan.stamp)

    def _add_result(self, result: Result, run_id: str, stamp: RunStamp) -> None:
        entry = Entry(
            run_id=run_id,
            status=result.status,
            seconds=result.attempts[-1].seconds if result.attempts else 0.0,
            runtime=result.runtime,
            snapshot=result.snapshot,
            metrics=result.metrics,
            tests=result.history[-1].tests,
            stamp=result.stamp or stamp,
        )
        earlier = [each for each in self._cells.get(result.id, ()) if each.run_id != run_id]
        entries = sorted([*earlier, entry], key=lambda each: each.run_id)
        kept = entries[-_MAX_ENTRIES:]
        last_pass = _last_pass(entries)
        if last_pass and last_pass not in kept:
            kept.insert(0, last_pass)
        # Only the runs that a result carries need their tests.
        older = [replace(each, tests=None) for each in kept[:-PAST_RUNS]]
        self._cells[result.id] = older + kept[-PAST_RUNS:]

    def _track_unanswered(self, record: Record) -> None:
        run_id = record.plan.run_id
        for cell in record.plan.own_cells:
            later = [entry.run_id for entry in self._cells.get(cell.id, ())[-1:]]
            later.append(self._unanswered.get(cell.id, ""))
            if max(later) > run_id or cell.id in record.unfinished:
                continue
            result = record.results.get(cell.id)
            if result is None or result.status in UNANSWERED:
                self._unanswered[cell.id] = run_id
            else:
                self._unanswered.pop(cell.id, None)

    def failed(self) -> set[str]:
        """Return the cells whose latest result is red, or that were last cancelled or missing."""
        red = {cell_id for cell_id, entries in self._cells.items() if _ends_red(entries)}
        return red | self._unanswered.keys()

    @property
    def has_results(self) -> bool:
        return bool(self._cells)

    def latest(self, cell_id: str) -> Entry | None:
        entries = self._cells.get(cell_id)
        return entries[-1] if entries else None

    def run_ids(self) -> set[str]:
        """Return the runs in which a cell last appeared, even if their records are gone."""
        latest = {entries[-1].run_id for entries in self._cells.values() if entries}
        return latest | set(self._unanswered.values())

    def runs_that_broke(self, last_passes: Iterable[Entry]) -> set[str]:
        """Return the latest run of each cell that has been red since one of these passes."""
        passes = {entry.run_id for entry in last_passes}
        found = set()
        for entries in filter(_ends_red, self._cells.values()):
            last_pass = _last_pass(entries)
            if last_pass and last_pass.run_id in passes:
                found.add(entries[-1].run_id)
        return found

    def covers(self, run_id: str) -> bool:
        return run_id in self._runs

    def save(self) -> None:
        runs = tuple(run_id for run_id in self._store.ids() if run_id in self._runs)
        stored = _Stored(format=FORMAT, runs=runs, cells=self._cells, unanswered=self._unanswered)
        with suppress(OSError):
            files.store(self._store.state / _FILE, stored)

    def seconds(self, cell_id: str, runtime: str | None) -> float | None:
        """Estimate a cell's duration. A failure may have ended early, so passes go first."""
        entries = [e for e in self._cells.get(cell_id, ()) if e.runtime == runtime and e.seconds]
        samples = [entry for entry in entries if entry.status.is_pass] or entries
        return median(entry.seconds for entry in samples[-3:]) if samples else None

    def with_past(self, result: Result) -> Result:
        """Add the cell's earlier results and its trend. A project's first run has no trend."""
        past = tuple(
            Past(
                run_id=e.run_id,
                status=e.status,
                seconds=e.seconds,
                metrics=e.metrics,
                tests=e.tests,
                stamp=e.stamp,
            )
            for e in self._cells.get(result.id, ())[-PAST_RUNS:]
        )
        before = past[-1].status if past else None
        found = trend(result.status, before) if self._cells else None
        return replace(result, past=past, trend=found)

    def last_passes(self, cell_ids: Iterable[str]) -> list[Entry]:
        passes = [_last_pass(self._cells.get(cell_id, [])) for cell_id in cell_ids]
        return [entry for entry in passes if entry]


def _ends_red(entries: list[Entry]) -> bool:
    return bool(entries) and entries[-1].status.is_red


def _last_pass(entries: list[Entry]) -> Entry | None:
    passes = [entry for entry in entries if entry.status.is_pass]
    return passes[-1] if passes else None

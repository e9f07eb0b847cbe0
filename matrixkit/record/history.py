"""How each cell has fared in earlier runs. It outlasts the records that it is made from."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from statistics import median

from matrixkit.model.errors import UsageError
from matrixkit.model.result import Result, Status, Trend, trend
from matrixkit.model.settings import Value
from matrixkit.record import format as files
from matrixkit.record.format import FORMAT, Versioned
from matrixkit.record.record import Record, read_record
from matrixkit.record.store import RunStore

_FILE = "history.json"
_REMEMBERED = 20


class Entry(Value, frozen=True, kw_only=True):
    run_id: str
    status: Status
    # Of the last attempt.
    seconds: float = 0.0
    runtime: str | None = None
    snapshot: str | None = None
    metrics: dict[str, float] = {}


class _Stored(Versioned, frozen=True, kw_only=True):
    runs: tuple[str, ...]
    cells: dict[str, list[Entry]]


class History:
    """Runs that end together may overwrite each other's update; the next reader catches up."""

    def __init__(self, store: RunStore, latest: Record | None = None) -> None:
        self._store = store
        stored = files.load(store.state / _FILE, _Stored)
        self._runs = set(stored.runs if stored else ())
        self._cells = stored.cells if stored else {}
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
        for result in record.results.values():
            if not (result.status.is_pass or result.status.is_red):
                continue
            entry = Entry(
                run_id=run_id,
                status=result.status,
                seconds=result.attempts[-1].seconds if result.attempts else 0.0,
                runtime=result.runtime,
                snapshot=result.snapshot,
                metrics=result.metrics,
            )
            earlier = [each for each in self._cells.get(result.id, ()) if each.run_id != run_id]
            entries = sorted([*earlier, entry], key=lambda each: each.run_id)
            last_pass = _last_pass(entries)
            recent = entries[-_REMEMBERED:]
            self._cells[result.id] = (
                [last_pass, *recent] if last_pass and last_pass not in recent else recent
            )

    def covers(self, run_id: str) -> bool:
        return run_id in self._runs

    def save(self) -> None:
        runs = tuple(run_id for run_id in self._store.ids() if run_id in self._runs)
        with suppress(OSError):
            stored = _Stored(format=FORMAT, runs=runs, cells=self._cells)
            files.store(self._store.state / _FILE, stored)

    def seconds(self, cell_id: str, runtime: str | None) -> float | None:
        """How long it is likely to take. A failure may have ended early, so passes go first."""
        entries = [e for e in self._cells.get(cell_id, ()) if e.runtime == runtime and e.seconds]
        telling = [entry for entry in entries if entry.status.is_pass] or entries
        return median(entry.seconds for entry in telling[-3:]) if telling else None

    def trend(self, result: Result) -> Trend | None:
        """None before the project's first run, when there is nothing to compare with."""
        entries = self._cells.get(result.id)
        return (
            trend(result.status, entries[-1].status if entries else None) if self._cells else None
        )

    def last_passes(self, cell_ids: Iterable[str]) -> list[Entry]:
        return [found for each in cell_ids if (found := _last_pass(self._cells.get(each, [])))]


def _last_pass(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in reversed(entries) if entry.status.is_pass), None)

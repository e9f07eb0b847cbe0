"""One cell in one recorded run, with all that it depended on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from matrixkit.agent.masking import MASK
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.provenance import Packages, Provenance
from matrixkit.model.result import UNANSWERED, Device, Outcome, Result, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import some
from matrixkit.plan import patterns
from matrixkit.plan.needs import with_needs
from matrixkit.record.format import StoredPackages, commands_of, load
from matrixkit.record.record import Record, read_plan, read_record, read_result
from matrixkit.record.uncommitted import SourceState, read_source


class RecordedCell(Struct, frozen=True, dict=True):
    record: Record
    cell: Cell
    result: Result

    @classmethod
    def only_one_in(cls, record: Record) -> RecordedCell:
        return cls(record, *record.rows[0])

    @classmethod
    def of(cls, record: Record, cell_id: str) -> RecordedCell:
        return cls(record, *next(row for row in record.rows if row[0].id == cell_id))

    @classmethod
    def read(cls, folder: Path, cell_id: str) -> RecordedCell:
        return cls.only_one_in(read_record(folder, only=cell_id))

    @property
    def run_id(self) -> str:
        return self.record.plan.run_id

    @property
    def settings(self) -> Settings:
        """The settings of the runtime that it ran on."""
        return self.cell.settings_on(self.result.runtime)

    @cached_property
    def needs(self) -> dict[str, RecordedCell]:
        """All the cells that it needs, directly or not, each after those that that one needs."""
        record = self.record
        planned = {cell.id: cell for cell in record.plan.cells} if self.cell.needs else {}
        found = {}
        for cell in with_needs([self.cell], planned.get)[:-1]:
            result = read_result(record.folder, record.plan, cell.id)
            missing = Result(id=cell.id, outcome=Outcome(status=Status.MISSING))
            found[cell.id] = RecordedCell(record, cell, result or missing)
        return found

    def masked_command(self, settings: Settings) -> str | None:
        """Name a script or pattern in which a secret was masked, which changes its meaning."""
        if self.cell.id not in self.record.plan.masked_commands:
            return None
        for name, lines in commands_of(settings).items():
            if MASK.decode() in "\n".join(lines):
                return name
        return None

    @property
    def provenance(self) -> Provenance:
        return self.result.provenance or Provenance()

    @cached_property
    def source(self) -> SourceState | None:
        return read_source(self.record.folder)

    @cached_property
    def packages(self) -> Packages | None:
        """The installed packages, or None if no attempt got far enough to list them."""
        listed = [attempt.packages for attempt in self.result.attempts if attempt.packages]
        path = self.record.file(listed[-1]) if listed else None
        stored = load(path, StoredPackages) if path else None
        return stored.packages if stored else None

    @property
    def host(self) -> dict[str, str]:
        devices = self.result.attempts[-1].devices if self.result.attempts else ()
        machine = {"machine": self.result.machine} if self.result.machine else {}
        return {**describe_devices(devices), **machine, **self.provenance.host}


_MOST_NAMED = 5
DEVICE_FACTS = ("device model", "device count", "driver")


def describe_devices(devices: Sequence[Device]) -> dict[str, str]:
    values = (
        ", ".join(sorted({each.model or each.pool for each in devices})),
        str(len(devices) or ""),
        ", ".join(sorted({each.driver for each in devices if each.driver})),
    )
    return {name: value for name, value in zip(DEVICE_FACTS, values, strict=True) if value}


def find_recorded_cell(
    name: str, folders: Iterable[Path], where: str, *, needs_result: bool = True
) -> RecordedCell:
    """Find the cell in the first record that has a result for it, or else that planned it."""
    known: dict[str, None] = {}
    unanswered = None
    for folder in folders:
        if (plan := read_plan(folder)) is None:
            continue
        ids = dict.fromkeys(cell.id for cell in plan.own_cells)
        known |= ids
        cell_id = name if name in ids else patterns.unwrap(name).rstrip("/")
        if cell_id in ids:
            found = RecordedCell.read(folder, cell_id)
            # A need that failed says how the cell stands, which an earlier pass would hide.
            is_blocked = found.result.outcome.cause == "needs"
            if found.result.status not in UNANSWERED or is_blocked or not needs_result:
                return found
            unanswered = unanswered or found
    if unanswered:
        return unanswered
    if matching := patterns.matches(name, known):
        fix = f"name one cell, not a suite or a pattern: {some(matching, _MOST_NAMED)}"
    elif known:
        nearest = patterns.nearest_id(name, known)
        fix = f"run it first, or check the name: the nearest id is {nearest}"
    else:
        fix = "run it, or name a run that has it with --from"
    raise UsageError(f"{where} has no cell {name!r}", fix)


def last_pass(bad: RecordedCell, folders: Iterable[Path]) -> RecordedCell | None:
    """Find the latest pass before `bad`, or else the first after. Prefer the same runtime."""
    passes = []
    for folder in folders:
        plan = read_plan(folder)
        if plan is None or plan.run_id == bad.run_id or plan.is_one_off:
            continue
        if any(cell.id == bad.cell.id for cell in plan.own_cells):
            found = RecordedCell.read(folder, bad.cell.id)
            if found.result.status.is_pass:
                passes.append(found)

    before = [each for each in passes if each.run_id < bad.run_id]
    nearest_first = sorted(before or passes, key=lambda each: each.run_id, reverse=bool(before))
    on_same_runtime = [each for each in nearest_first if each.result.runtime == bad.result.runtime]
    return next(iter(on_same_runtime or nearest_first), None)

"""Writes a record as its run goes, so that a killed run still reports."""

from __future__ import annotations

import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from matrixkit.agent.identity import own_identity, user_name
from matrixkit.agent.masking import Secrets
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError
from matrixkit.model.provenance import Packages
from matrixkit.model.result import Result
from matrixkit.model.text import digest, file_name
from matrixkit.record import format as files
from matrixkit.record.format import FORMAT, End, Plan, StoredPackages, StoredResult, Versioned
from matrixkit.record.progress import Owner, ProgressWriter
from matrixkit.record.record import Record
from matrixkit.record.store import RunStore
from matrixkit.source.record_files import PLAN_FILE

# Room for each cell's folder and result, set aside in case a cell fills the disk.
_RESERVE_PER_CELL = 16 << 10
_MAX_RESERVED = 32 << 20


def _has_secret_command(cell: Cell, hidden: Secrets) -> bool:
    for settings in cell.variants:
        for lines in files.commands_of(settings).values():
            if any(hidden.mask_text(line) != line for line in lines):
                return True
    return False


class RecordWriter:
    def __init__(self, store: RunStore, plan: Plan, hidden: Secrets, output: Path | None) -> None:
        masked = [c.id for c in plan.own_cells if hidden and _has_secret_command(c, hidden)]
        self.plan = files.scrubbed(replace(plan, masked_commands=tuple(masked)), hidden)
        self.hidden = hidden
        self.results: dict[str, Result] = {}
        self._store = store
        self.notes: list[str] = []
        # What kept the record from being whole.
        self.fault: str | None = None
        self.idle_device_seconds: float | None = None
        self._setup_logs = itertools.count(1)
        try:
            self.folder, self._lock = store.create_folder(plan.run_id, output)
            self.progress = self._begin()
        except OSError as error:
            raise MachineError(
                f"cannot write the record in {output or store.state}: {error.strerror}",
                "make it writable, or free some space",
                cause="disk",
            ) from None
        self._reserve = self.folder / ".reserve"
        with suppress(OSError):
            size = min(_MAX_RESERVED, _RESERVE_PER_CELL * (len(plan.own_cells) + 4))
            self._reserve.write_bytes(bytes(size))

    def _begin(self) -> ProgressWriter:
        # Before the plan, so that whoever finds the run can cancel it.
        progress = ProgressWriter(self.folder)
        progress.add(Owner(user_name(), own_identity()))
        try:
            files.store(self.folder / PLAN_FILE, self.plan)
        except OSError:
            # Without a plan beside it, the next run would refuse an `--output` folder that has it.
            shutil.rmtree(self.folder / files.SOURCE_FOLDER, ignore_errors=True)
            raise
        return progress

    def file(self, relative: str | None) -> Path | None:
        return self.folder / relative if relative else None

    def attempt_log(self, cell_id: str, attempt: int) -> str:
        return files.attempt_log(cell_id, attempt)

    def attempt_artifacts(self, cell_id: str, attempt: int) -> str:
        return f"{files.cell_folder(cell_id)}/attempt-{attempt}-artifacts"

    def attempt_tests(self, cell_id: str, attempt: int) -> str:
        return f"{files.cell_folder(cell_id)}/attempt-{attempt}-tests.jsonl"

    def service_log(self, cell_id: str, attempt: int, number: int, service: str) -> str:
        folder = f"{files.cell_folder(cell_id)}/attempt-{attempt}-services"
        return f"{folder}/{self._log_name(number, service)}"

    def setup_log(self, title: str) -> str:
        return f"{files.SETUP_FOLDER}/{self._log_name(next(self._setup_logs), title)}"

    def _log_name(self, number: int, title: str) -> str:
        name = file_name(self.hidden.mask_text(title)[:50]).rpartition("-")[0]
        return f"{number}-{name}.log"

    def add(self, result: Result) -> Result:
        """Store a result, and return it as it was stored."""
        result = self.results[result.id] = files.scrubbed(result, self.hidden)
        stored = StoredResult(format=FORMAT, run_id=self.plan.run_id, result=result)
        self._write(files.result_file(result.id), stored)
        return result

    def add_packages(self, packages: Packages) -> str | None:
        """Store a package list, from any thread, and return its file's name. Cells share files."""
        stored = files.scrubbed(StoredPackages(format=FORMAT, packages=packages), self.hidden)
        name = f"{files.SOURCE_FOLDER}/packages-{digest(stored):.12}.json"
        try:
            if not (self.folder / name).exists():
                files.store(self.folder / name, stored)
        except OSError:
            return None
        return name

    def finish(self, *, interrupted: bool) -> Record:
        with suppress(OSError):
            self._reserve.unlink()
        self._write(files.END_FILE, self._end(interrupted))
        os.close(self._lock)
        # Made again, since writing it may have been the fault.
        end = self._end(interrupted)
        return Record(self.folder, self.plan, self.plan.own_cells, self.results, end)

    def discard(self) -> None:
        """Delete the record of a run that proved to be a usage error before any cell began."""
        for name in (PLAN_FILE, self._reserve.name):
            (self.folder / name).unlink(missing_ok=True)
        for name in (files.SETUP_FOLDER, files.SOURCE_FOLDER):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self._store.remove(self.plan.run_id)
        os.close(self._lock)

    def _end(self, interrupted: bool) -> End:
        end = End(
            format=FORMAT,
            finished=time.time(),
            interrupted=interrupted,
            notes=tuple(self.notes),
            fault=self.fault,
            idle_device_seconds=self.idle_device_seconds,
        )
        return files.scrubbed(end, self.hidden)

    def _write(self, name: str, value: Versioned) -> None:
        for _ in range(8):
            try:
                files.store(self.folder / name, value)
            except OSError as error:
                problem = f"cannot write {name} in the record: {error.strerror}"
                if not self._shrink_reserve():
                    break
            else:
                return
        self.fault = self.fault or problem

    def _shrink_reserve(self) -> bool:
        """Free only a little of the reserve, or the cell that filled the disk would take it."""
        try:
            size = self._reserve.stat().st_size
            os.truncate(self._reserve, max(0, size - _RESERVE_PER_CELL))
        except OSError:
            return False
        return size > 0

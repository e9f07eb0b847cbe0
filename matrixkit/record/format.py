"""The files of a run's record. docs/records.md describes them for users."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from matrixkit.agent.masking import Secrets
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.provenance import Packages
from matrixkit.model.result import Result
from matrixkit.model.settings import Pool, Value
from matrixkit.model.text import digest, file_name
from matrixkit.plan.selection import Selection
from matrixkit.record.origin import Origin
from matrixkit.source.listing import PLAN_FILE

FORMAT = 1
END_FILE = "end.json"
CELLS_FOLDER = "cells"
SETUP_FOLDER = "setup"
# What the cells depended on, beyond their settings.
SOURCE_FOLDER = "provenance"
RECORD_PARTS = (CELLS_FOLDER, SETUP_FOLDER, SOURCE_FOLDER, END_FILE, PLAN_FILE)
# Names and fixed words. A very short secret must not make a record unreadable.
_NEVER_MASKED = frozenset(("id", "run_id", "suite", "status", "shell", "fault", "devices"))
_NEVER_MASKED |= {
    "log",
    "artifacts",
    "setup_log",
    "snapshot",
    "packages",
    "type",
    "commit",
    "part",
    "fingerprint",
    "runner",
    "trend",
}

T = TypeVar("T")


class Versioned(Value, frozen=True, kw_only=True):
    format: int


class Plan(Versioned, frozen=True, kw_only=True):
    run_id: str
    started: float
    origin: Origin
    # The selection before `--runner` and `--shard`, and a digest that its other parts share.
    cells: tuple[Cell, ...]
    fingerprint: str
    runner: str | None = None
    shard: tuple[int, int] | None = None
    # The ids that this record is to hold, if not all.
    part: tuple[str, ...] | None = None
    # Why it is right that this record holds no cell.
    empty_because: str | None = None
    # `--runtime` and `--set`, which the cells' settings already include.
    runtime: str | None = None
    assignments: tuple[str, ...] = ()
    pools: dict[str, Pool] = {}
    # For `repro`: the run that this one repeats. It is no part of any cell's history.
    replay_of: str | None = None
    # The cells whose `run` or `setup` held a secret, and so cannot be run as they are stored.
    masked_commands: tuple[str, ...] = ()

    @classmethod
    def of(cls, selection: Selection, run_id: str, started: float, origin: Origin) -> Plan:
        criteria = selection.criteria
        in_order = sorted(msgspec.to_builtins(selection.whole), key=lambda cell: str(cell["id"]))
        is_whole = len(selection.cells) == len(selection.whole)
        return cls(
            format=FORMAT,
            run_id=run_id,
            started=started,
            origin=origin,
            cells=selection.whole,
            fingerprint=digest(in_order),
            runner=criteria.runner,
            shard=criteria.shard,
            part=None if is_whole else tuple(cell.id for cell in selection.cells),
            empty_because=selection.empty_because,
            runtime=criteria.runtime,
            assignments=criteria.assignments,
        )

    @property
    def own_cells(self) -> tuple[Cell, ...]:
        part = set(self.part or ())
        return tuple(cell for cell in self.cells if self.part is None or cell.id in part)


class StoredResult(Versioned, frozen=True, kw_only=True):
    run_id: str
    result: Result


class StoredPackages(Versioned, frozen=True, kw_only=True):
    packages: Packages


class End(Versioned, frozen=True, kw_only=True):
    finished: float
    interrupted: bool = False
    notes: tuple[str, ...] = ()
    # What kept the record from being whole. Such a run is never green.
    fault: str | None = None


def cell_folder(cell_id: str) -> str:
    return f"{CELLS_FOLDER}/{file_name(cell_id)}"


def result_file(cell_id: str) -> str:
    return f"{cell_folder(cell_id)}/result.json"


def scrubbed(value: T, hidden: Secrets) -> T:
    """The value with secrets masked, and with text that is not Unicode made storable."""

    def scrub(part: Any, *, mask: bool) -> Any:
        if isinstance(part, str):
            text = hidden.mask_text(part) if mask else part
            return text if text.isascii() else text.encode(errors="backslashreplace").decode()
        if isinstance(part, list | tuple):
            return [scrub(item, mask=mask) for item in part]
        if isinstance(part, dict):
            return {k: scrub(v, mask=k not in _NEVER_MASKED) for k, v in part.items()}
        return part

    return msgspec.convert(scrub(msgspec.to_builtins(value), mask=True), type(value))


def store(path: Path, value: Versioned) -> None:
    """Readers see the old file or the whole new one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(value) + b"\n")
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def load(path: Path, kind: type[T]) -> T | None:
    """None for a file that is absent, cut short or not ours."""
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=Versioned).format
        if version > FORMAT:
            raise UsageError(
                f"{path} has format {version}, and this matrixkit reads up to {FORMAT}",
                "upgrade matrixkit",
            )
        return msgspec.json.decode(data, type=kind)
    except (OSError, ValueError, msgspec.MsgspecError):
        return None

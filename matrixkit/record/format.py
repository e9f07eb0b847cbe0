"""The files of a run's record. docs/records.md describes them for users."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from matrixkit.agent.files import write_atomically
from matrixkit.agent.masking import Secrets
from matrixkit.config.registry import is_repository
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.provenance import Packages
from matrixkit.model.result import Result, RunStamp
from matrixkit.model.settings import Pool, Settings, Value
from matrixkit.model.text import digest, file_name
from matrixkit.plan.selection import Selection
from matrixkit.record.includes import StoredInclude, content_digest
from matrixkit.record.origin import Origin
from matrixkit.source.record_files import PLAN_FILE

FORMAT = 1
END_FILE = "end.json"
CELLS_FOLDER = "cells"
SETUP_FOLDER = "setup"
# What the cells depended on, beyond their settings.
SOURCE_FOLDER = "provenance"
RECORD_PARTS = (CELLS_FOLDER, SETUP_FOLDER, SOURCE_FOLDER, END_FILE, PLAN_FILE)
# The fields of each type that hold ids, paths in the record or fixed words. A very short secret
# must not make a record unreadable. Fields of an Enum or Literal type are never masked either.
_NEVER_MASKED = {
    "Attempt": {"log", "artifacts", "packages", "curves"},
    "Cell": {"id", "suite", "needs", "shared_runner"},
    "Device": {"id"},
    "Metric": {"tolerance"},
    "Origin": {"commit"},
    "Part": {"log"},
    "Past": {"run_id"},
    "PastTests": {"failed", "flaky", "recovered"},
    "Plan": {
        *("run_id", "fingerprint", "runner", "part", "replay_of"),
        *("masked_commands", "only_needed"),
    },
    "Provenance": {"commit"},
    "Quarantine": {"until"},
    "Result": {"id", "run_id", "snapshot", "setup_log"},
    "RunStamp": {"commit", "batch"},
    "Settings": {"runner"},
    "StoredInclude": {"sha256"},
    "StoredResult": {"run_id"},
    "Tests": {"file", "recovered"},
    "TpuVm": {"type"},
}
# In the names of variables, metrics and packages, a shorter secret is there by chance.
_SHORTEST_IN_KEYS = 8
_UNORDERED = {"tags", "needs", "secrets", "exclusive", "pass_env", "owners"}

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
    # For `repro`: the run that this one repeats.
    replay_of: str | None = None
    # The cells whose commands or patterns held a secret, and so cannot be run as they are stored.
    masked_commands: tuple[str, ...] = ()
    # What followed `--`, which the cells' `args` already include.
    arguments: tuple[str, ...] = ()
    # The host variables that replaced a default in a setting.
    variables: dict[str, str] = {}
    # What the config included. It is for people: a rerun takes its settings from `cells`.
    includes: tuple[StoredInclude, ...] = ()
    # The repository that held snapshots.
    registry: str | None = None
    # The cells that were selected only because others need them.
    only_needed: tuple[str, ...] = ()

    @classmethod
    def of(cls, selection: Selection, run_id: str, started: float, origin: Origin) -> Plan:
        criteria = selection.criteria
        is_whole = len(selection.cells) == len(selection.whole)
        return cls(
            format=FORMAT,
            run_id=run_id,
            started=started,
            origin=origin,
            cells=selection.whole,
            fingerprint=_fingerprint(selection),
            runner=criteria.runner,
            shard=criteria.shard,
            part=None if is_whole else tuple(cell.id for cell in selection.cells),
            empty_because=selection.empty_because,
            runtime=criteria.runtime,
            assignments=criteria.assignments,
            arguments=criteria.arguments,
            variables=dict(selection.variables),
            includes=tuple(map(StoredInclude.of, selection.included)),
            only_needed=tuple(sorted(selection.only_needed)),
        )

    @property
    def is_one_off(self) -> bool:
        """Whether it is a repro or had arguments, and so is no part of any cell's history."""
        return bool(self.replay_of or self.arguments)

    @property
    def usable_registry(self) -> str | None:
        """None too if a part of its name was masked as a secret."""
        return self.registry if self.registry and is_repository(self.registry) else None

    @property
    def stamp(self) -> RunStamp:
        origin = self.origin
        is_split = self.shard is not None or self.runner is not None
        batch = digest(origin.commit, origin.pipeline, self.fingerprint)[:12] if is_split else None
        commit = origin.commit and origin.commit[:12]
        return RunStamp(commit=commit, edited=bool(origin.edits), batch=batch)

    @property
    def own_cells(self) -> tuple[Cell, ...]:
        part = set(self.part or ())
        return tuple(cell for cell in self.cells if self.part is None or cell.id in part)


def _fingerprint(selection: Selection) -> str:
    cells = sorted(selection.whole, key=lambda cell: cell.id)
    if not selection.depends_on_host:
        return digest([_without_order(cell) for cell in cells])
    # The commit and the edits, which shards must share too, stand for the main file.
    criteria = selection.criteria
    ids = [cell.id for cell in cells]
    return digest(ids, criteria.assignments, criteria.runtime, content_digest(selection.included))


def _without_order(cell: Cell) -> Any:
    """Sort what means the same in any order, as a generator may take it from a set."""
    data = msgspec.to_builtins(cell, order="deterministic")
    for part in (data, data["settings"], *data.get("fallbacks", ())):
        for name in _UNORDERED & part.keys():
            part[name] = sorted(part[name])
    return data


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
    # Summed over the devices that its cells could lease: how long they held none of them.
    idle_device_seconds: float | None = None


def cell_folder(cell_id: str) -> str:
    return f"{CELLS_FOLDER}/{file_name(cell_id)}"


def result_file(cell_id: str) -> str:
    return f"{cell_folder(cell_id)}/result.json"


def attempt_log(cell_id: str, attempt: int) -> str:
    return f"{cell_folder(cell_id)}/attempt-{attempt}.log"


def commands_of(settings: Settings) -> dict[str, Sequence[str]]:
    """Return the scripts and patterns by key. With a secret masked, they mean something else."""
    return {
        "run": settings.run,
        "steps": [line for step in settings.steps for line in step.run],
        "services": [line for each in settings.services.values() for line in each.run + each.ready],
        "teardown": settings.teardown,
        "preflight": settings.preflight,
        "junit": settings.junit,
        "setup": [line for step in settings.setup for line in step.run],
        "metrics": [metric.pattern for metric in settings.metrics.values()],
        "expect": settings.expect,
        "forbid": settings.forbid,
    }


def scrubbed(value: T, hidden: Secrets) -> T:
    """Return the value with secrets masked, and with text that is not Unicode made storable."""

    @cache
    def clean(text: str, shortest: int = 1) -> str:
        return _storable(hidden.mask_text(text, shortest=shortest))

    def scrub(stored: Any, original: Any) -> Any:
        """`stored` is `original` in JSON's types, where a field looks like a user's key."""
        if isinstance(original, msgspec.Struct):
            exempt = _exempt_fields(type(original))
            return {
                name: _unmasked(part) if name in exempt else scrub(part, getattr(original, name))
                for name, part in stored.items()
            }
        if isinstance(stored, dict):
            pairs = zip(stored.items(), original.values(), strict=True)
            return {
                clean(key, _SHORTEST_IN_KEYS) if isinstance(key, str) else key: scrub(part, source)
                for (key, part), source in pairs
            }
        if isinstance(stored, list | tuple):
            return [scrub(*pair) for pair in zip(stored, original, strict=True)]
        is_text = isinstance(stored, str) and not isinstance(original, Enum)
        return clean(stored) if is_text else stored

    return msgspec.convert(scrub(msgspec.to_builtins(value), value), type(value))


@cache
def _exempt_fields(kind: type) -> set[str]:
    words = {field.name for field in msgspec.structs.fields(kind) if _is_literal(field.type)}
    return words | _NEVER_MASKED.get(kind.__name__, set())


def _is_literal(annotation: Any) -> bool:
    """Tell whether the only text that a field of this type can hold is that of a Literal."""
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    is_union = get_origin(annotation) in (Union, UnionType)
    choices = get_args(annotation) if is_union else (annotation,)
    texts = [choice for choice in choices if choice not in (int, float, bool, NoneType)]
    return all(get_origin(choice) is Literal for choice in texts)


def _unmasked(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return [_unmasked(each) for each in part]
    return _storable(part) if isinstance(part, str) else part


def _storable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def store(path: Path, value: Versioned) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, msgspec.json.encode(value) + b"\n")


def load(path: Path, kind: type[T]) -> T | None:
    """Read a stored file. Return None for one that is absent, cut short or not ours."""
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

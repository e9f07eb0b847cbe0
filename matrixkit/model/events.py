"""What a run tells its reporter as it goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matrixkit.model.result import Attempt, Device, Result


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class TaskStarted:
    """A pull, build or set-up step has begun. Its log names it in later events."""

    title: str
    log: Path


@dataclass(frozen=True)
class TaskProgress:
    log: Path
    text: str


@dataclass(frozen=True)
class TaskFinished:
    log: Path
    ok: bool


@dataclass(frozen=True)
class CellWaiting:
    id: str
    reason: str


@dataclass(frozen=True)
class CellStarted:
    id: str
    attempt: int
    devices: tuple[Device, ...]
    log: Path


@dataclass(frozen=True)
class CellFinishing:
    """It has given up its lease, and is still being cleared away."""

    id: str


@dataclass(frozen=True)
class CellRetrying:
    id: str
    after: Attempt


@dataclass(frozen=True)
class CellFinished:
    result: Result


Event = (
    Note
    | TaskStarted
    | TaskProgress
    | TaskFinished
    | CellWaiting
    | CellStarted
    | CellFinishing
    | CellRetrying
    | CellFinished
)
Emit = Callable[[Event], None]

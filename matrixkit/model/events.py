"""What a run tells its reporter as it goes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from matrixkit.model.result import Attempt, Device, Result


class Event(Struct, frozen=True):
    pass


class Note(Event, frozen=True):
    text: str


class TaskStarted(Event, frozen=True):
    """Work with a log, such as a pull or a set-up step, has begun. Later events name that log."""

    title: str
    log: Path


class ChoreStarted(Event, frozen=True):
    """Work with no log has begun. It is mostly quick, and is shown only if it lasts."""

    key: int
    title: str


class TaskProgress(Event, frozen=True):
    # A task's log, or a chore's key.
    key: Path | int
    text: str


class TaskFinished(Event, frozen=True):
    key: Path | int
    ok: bool


class CellWaiting(Event, frozen=True):
    id: str
    reason: str


class WaitEnded(Event, frozen=True):
    id: str


class CellStarted(Event, frozen=True):
    id: str
    attempt: int
    devices: tuple[Device, ...]
    log: Path


class CellStage(Event, frozen=True):
    """The part of its attempt that a running cell has come to. Empty for a plain script."""

    id: str
    text: str


class CellFinishing(Event, frozen=True):
    """It has given up its lease, and is still being cleared away."""

    id: str


class CellRetrying(Event, frozen=True):
    id: str
    after: Attempt


class CellFinished(Event, frozen=True):
    result: Result


Emit = Callable[[Event], None]

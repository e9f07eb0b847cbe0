"""Keeps a run's events in its record, for `logs`, `report` and `runs` in another terminal."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from matrixkit.model import events
from matrixkit.record import progress
from matrixkit.record.writer import RecordWriter

# Set by a worker that prepares cells: from a task's title to the cells that wait for that task.
cells_of_task: ContextVar[Callable[[str], tuple[str, ...]] | None] = ContextVar(
    "cells_of_task", default=None
)


def keeping_progress(record: RecordWriter, emit: events.Emit) -> events.Emit:
    def keep_and_emit(event: events.Event) -> None:
        if line := _line(event, record):
            record.progress.add(line)
        emit(event)

    return keep_and_emit


def _line(event: events.Event, record: RecordWriter) -> progress.Line | None:
    def name(log: Path) -> str:
        return log.relative_to(record.folder).as_posix()

    mask = record.hidden.mask_text
    match event:
        case events.TaskStarted():
            cells = cells_of_task.get()
            return progress.Task(
                event.title, name(event.log), cells(event.title) if cells else None
            )
        case events.TaskFinished(Path() as log):
            return progress.TaskEnded(name(log))
        case events.CellWaiting():
            return progress.Waiting(event.id, mask(event.reason))
        case events.WaitEnded():
            return progress.Waiting(event.id, "")
        case events.CellRetrying():
            return progress.Waiting(event.id, f"to try again ({event.after.outcome.status.value})")
        case events.CellStarted():
            ids = ",".join(device.id for device in event.devices)
            devices = f"{event.devices[0].pool} {ids}" if ids else ""
            return progress.Running(event.id, event.attempt, time.time(), devices)
    return None

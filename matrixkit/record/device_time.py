"""How long a run held devices, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from matrixkit.model.cell import Cell
from matrixkit.model.result import Result
from matrixkit.record.record import Record


class DeviceTime(NamedTuple):
    """Each is in seconds, times the number of devices."""

    used: float
    # None where a cluster or a cloud hands out the devices, and for a run that has not ended.
    idle: float | None
    # The part of `used` that went to red cells.
    failed: float

    @classmethod
    def of(cls, record: Record) -> DeviceTime:
        idle = record.end.idle_device_seconds if record.end else None
        used = failed = 0.0
        for cell, result in record.rows:
            seconds = device_seconds([result]) * _machines(cell, result)
            used += seconds
            failed += seconds if result.status.is_red else 0
        return cls(round(used, 3), idle, round(failed, 3))


def _machines(cell: Cell, result: Result) -> int:
    """On a TPU slice, an attempt lists only the first worker's devices."""
    ran = cell.settings_on(result.runtime)
    return ran.workers if ran.tpu_vm else 1


def device_seconds(results: Iterable[Result]) -> float:
    attempts = (attempt for result in results for attempt in result.attempts)
    return round(sum((len(each.devices) * each.seconds for each in attempts), 0.0), 3)

"""How long a run held devices, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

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
        results = record.all_results
        idle = record.end.idle_device_seconds if record.end else None
        red = (result for result in results if result.status.is_red)
        return cls(device_seconds(results), idle, device_seconds(red))


def device_seconds(results: Iterable[Result]) -> float:
    attempts = (attempt for result in results for attempt in result.attempts)
    return round(sum((len(each.devices) * each.seconds for each in attempts), 0.0), 3)

"""Where and when each attempt ran, laid out in lanes."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.model.result import Attempt, Device, Result
from matrixkit.record.record import Record

# A start is read from one clock and a length from another, so neighbours can seem to overlap.
_CLOCK_SLACK = 0.05
_TICK_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
_MAX_TICKS = 6
_CHART_WIDTH_IN_CHARACTERS = 140


@dataclass(frozen=True)
class Bar:
    result: Result
    attempt: Attempt

    @property
    def start(self) -> float:
        return self.attempt.started

    @property
    def end(self) -> float:
        return self.attempt.started + self.attempt.seconds

    def label(self, percent: float) -> str:
        """Return as much of the id's end as a bar that wide has room for."""
        name, room = self.result.id, int(percent * _CHART_WIDTH_IN_CHARACTERS / 100) - 1
        if len(name) <= room:
            return name
        return "…" + name[1 - room :] if room > 4 else ""


@dataclass(frozen=True)
class Lane:
    # None for cells that lease no device.
    device: Device | None
    bars: list[Bar]


@dataclass(frozen=True)
class Timeline:
    """One machine, from the start of its first attempt to the end of its last."""

    machine: str | None
    start: float
    seconds: float
    lanes: list[Lane]

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 3)

    def held(self, lane: Lane) -> float:
        return min(100, self.percent(sum(bar.attempt.seconds for bar in lane.bars)))

    @property
    def utilisation(self) -> float | None:
        """The percentage of the time for which the devices that were leased at all were held."""
        shares = [self.held(lane) for lane in self.lanes if lane.device]
        return sum(shares) / len(shares) if shares else None

    @property
    def ticks(self) -> list[float]:
        least = self.seconds / _MAX_TICKS
        whole_hours = (least // 3600 + 1) * 3600
        step = min((each for each in _TICK_SECONDS if each >= least), default=whole_hours)
        # The last stretch is left free, as a label there would be cut off.
        return [step * number for number in range(int(self.seconds * 0.88 / step) + 1)]


def timelines(record: Record) -> list[Timeline]:
    by_machine: dict[str | None, list[Bar]] = defaultdict(list)
    for result in record.all_results:
        for attempt in result.attempts:
            by_machine[result.machine].append(Bar(result, attempt))
    return [_timeline(name, by_machine[name]) for name in sorted(by_machine, key=str)]


def _timeline(machine: str | None, bars: Sequence[Bar]) -> Timeline:
    by_device: dict[Device | None, list[Bar]] = defaultdict(list)
    for bar in sorted(bars, key=lambda bar: bar.start):
        for device in bar.attempt.devices or [None]:
            by_device[device].append(bar)
    lanes = [
        Lane(device, packed)
        for device in sorted(by_device, key=_natural_order)
        for packed in _pack(by_device[device])
    ]
    start = min(bar.start for bar in bars)
    return Timeline(machine, start, max(0.001, max(bar.end for bar in bars) - start), lanes)


def _natural_order(device: Device | None) -> tuple[bool, str, int, str]:
    return (False, device.pool, len(device.id), device.id) if device else (True, "", 0, "")


def _pack(bars: Sequence[Bar]) -> list[list[Bar]]:
    """Pack bars into as few lanes as keep them apart. Two machines may share a name."""
    lanes: list[list[Bar]] = []
    free_from: list[tuple[float, int]] = []
    for bar in bars:
        if free_from and free_from[0][0] <= bar.start + _CLOCK_SLACK:
            number = heapq.heappop(free_from)[1]
        else:
            number = len(lanes)
            lanes.append([])
        lanes[number].append(bar)
        heapq.heappush(free_from, (bar.end, number))
    return lanes

"""Splitting a selection evenly, and the same way on every machine."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from matrixkit.model.cell import Cell
from matrixkit.plan.needs import groups, never_starting

# `all` is only known on the machine itself, which must not change the split.
_DEVICES_IN_ALL = 8


def by_runner(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    """Group the cells for `split`. One job runs a shard, so no shard may span runners."""
    found: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        found[cell.runner].append(cell)
    return dict(found)


def split(cells: Sequence[Cell], count: int, timings: Mapping[str, float] | None) -> dict[str, int]:
    """Return each cell's shard, numbered from 1. Connected cells stay together."""
    usual = median(timings.values()) if timings else 1.0
    idle = never_starting(cells)

    def weight(cell: Cell) -> float:
        if cell.id in idle:
            return 0
        seconds = (timings or {}).get(cell.id, usual) * cell.settings.nodes
        if not cell.settings.has_accelerator:
            return seconds
        devices = cell.settings.devices
        return seconds * (_DEVICES_IN_ALL if devices == "all" else devices)

    def turn(group: list[Cell]) -> tuple[bool, bool, float, str]:
        """Those that can give a verdict go first, so that as many shards as possible have one."""
        return (
            all(cell.id in idle for cell in group),
            all(cell.settings.quarantine for cell in group),
            -sum(map(weight, group)),
            min(cell.id for cell in group),
        )

    # By id, so that sums do not depend on the order in which the cells were named.
    ordered = sorted(groups(sorted(cells, key=lambda cell: cell.id)), key=turn)
    if not timings and len(ordered) == len(cells):
        return {cell.id: number % count + 1 for number, (cell,) in enumerate(ordered)}
    loads = [(0.0, 0, shard) for shard in range(1, min(count, len(ordered)) + 1)]
    shards: dict[str, int] = {}
    for group in ordered:
        load, size, shard = loads[0]
        shards |= {cell.id: shard for cell in group}
        heapq.heapreplace(loads, (load + sum(map(weight, group)), size + len(group), shard))
    return shards

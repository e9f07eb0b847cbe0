"""Splitting a selection evenly, and the same way on every machine."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from statistics import median

from matrixkit.model.cell import Cell

# `all` is only known on the machine itself, which must not change the split.
_DEVICES_IN_ALL = 8


def split(cells: Sequence[Cell], count: int, timings: Mapping[str, float] | None) -> dict[str, int]:
    """Return each cell's shard, numbered from 1."""
    usual = median(timings.values()) if timings else 1.0

    def weight(cell: Cell) -> float:
        if cell.never_starts:
            return 0
        seconds = (timings or {}).get(cell.id, usual)
        if cell.settings.accelerator in (None, "none"):
            return seconds
        devices = cell.settings.devices
        return seconds * (_DEVICES_IN_ALL if devices == "all" else devices)

    # Cells that can give a verdict are dealt first, so that as many shards as possible have one.
    ordered = sorted(
        cells, key=lambda c: (c.never_starts, bool(c.settings.quarantine), -weight(c), c.id)
    )
    if not timings:
        return {cell.id: number % count + 1 for number, cell in enumerate(ordered)}
    loads = [(0.0, 0, shard) for shard in range(1, min(count, len(cells)) + 1)]
    shards = {}
    for cell in ordered:
        load, size, shard = loads[0]
        shards[cell.id] = shard
        heapq.heapreplace(loads, (load + weight(cell), size + 1, shard))
    return shards

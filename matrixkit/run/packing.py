"""The order in which a run's cells ask for their devices, so that the last one ends soon.

A failure is worth most if it comes early, so cells that are likely to fail go first if they can.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from matrixkit.plan.needs import with_needs
from matrixkit.prepare.runtimes import Placement
from matrixkit.run.simulation import Capacity, wall_seconds

# The search takes some 20 ms. More tries gain under half a per cent.
_TRIES, _PLACEMENTS = 2000, 60_000
# With more cells than this, the small ones fill the gaps in any order.
_MOST_SEARCHED = 200
# Early on, an order that is worse by this share is taken too, to get out of dead ends.
_SLACK = 0.01
_MOST_MOVED = 64
# Durations are not known better than this, so a run is no longer for it.
_NOISE, _NOISE_SECONDS = 0.02, 0.25


class Shape(NamedTuple):
    devices: int
    seconds: float


def in_order(
    cells: Sequence[Placement],
    expected: Mapping[str, float | None],
    capacity: Capacity,
    likely_failures: Sequence[Placement] = (),
) -> list[tuple[Placement, float]]:
    """Sort the cells by device time, most first, and rearrange each pool.

    Each comes with a priority for the queue, which falls along the list.
    As many of `likely_failures` go before all others as can without making the run longer.
    """
    packer = _Packer(cells, expected, capacity)
    ordered = packer.with_first(likely_failures)
    return list(zip(ordered, sorted(packer.weights.values(), reverse=True), strict=True))


class _Packer:
    def __init__(
        self, cells: Sequence[Placement], expected: Mapping[str, float | None], capacity: Capacity
    ) -> None:
        self._by_id = {each.cell.id: each for each in cells}
        self._expected = expected
        self._capacity = capacity
        usual = median([seconds for seconds in expected.values() if seconds] or [1.0])
        self._seconds = {cell_id: expected[cell_id] or usual for cell_id in self._by_id}
        # For each cell that others need, the weight of the heaviest chain that waits for it.
        self._waiting_chain: dict[str, float] = {}
        needing = [each.cell for each in cells if each.cell.needs]
        for cell in reversed(with_needs(needing, {each.id: each for each in needing}.get)):
            for need in cell.needs:
                heaviest = self._waiting_chain.get(need, 0.0)
                self._waiting_chain[need] = max(heaviest, self._weight(cell.id))
        self.weights = {cell_id: self._weight(cell_id) for cell_id in self._by_id}
        self._by_weight = sorted(cells, key=lambda each: self.weights[each.cell.id], reverse=True)

    def with_first(self, likely_failures: Sequence[Placement]) -> list[Placement]:
        plain = self._packed(self._by_weight, kept=0)
        wanted = [each.cell for each in likely_failures[:_MOST_MOVED]]
        cells = {cell_id: each.cell for cell_id, each in self._by_id.items()}
        while wanted:
            first = [self._by_id[cell.id] for cell in with_needs(wanted, cells.get)]
            moved = list({each.cell.id: each for each in (*first, *self._by_weight)}.values())
            # The heaviest cells decide when a run ends.
            compared = {each.cell.id for each in (*first, *plain[:_MOST_SEARCHED])}
            latest = self._end_of(plain, compared) * (1 + _NOISE) + _NOISE_SECONDS
            # The search does not see connected cells, so it can do harm.
            for order in (self._packed(moved, kept=len(first)), moved):
                if self._end_of(order, compared) <= latest:
                    return order
            wanted = wanted[: len(wanted) // 2]
        return plain

    def _end_of(self, order: Sequence[Placement], ids: set[str]) -> float:
        starting = [each for each in order if each.cell.id in ids and each.outcome is None]
        return wall_seconds(starting, self._seconds, self._capacity)

    def _shape(self, placement: Placement) -> Shape:
        devices = placement.resources.leased_count or placement.settings.nodes
        return Shape(devices, self._seconds[placement.cell.id])

    def _weight(self, cell_id: str) -> float:
        devices, seconds = self._shape(self._by_id[cell_id])
        return devices * seconds + self._waiting_chain.get(cell_id, 0.0)

    def _packed(self, cells: Sequence[Placement], *, kept: int) -> list[Placement]:
        """Rearrange each pool. The first `kept` cells stay where they are."""
        ordered = list(cells)
        pools: dict[Hashable, list[int]] = defaultdict(list)
        for place, placement in enumerate(ordered):
            # The search takes it that any cell can start at any time.
            is_connected = placement.cell.needs or placement.cell.id in self._waiting_chain
            if placement.resources.choices and not is_connected:
                pools[placement.machine_name, placement.resources.choices].append(place)
        for places in pools.values():
            members = [ordered[place] for place in places]
            devices = len(members[0].resources.choices)
            # The search knows of no limit but the devices, and a guess is not worth fitting.
            is_known = any(self._expected[each.cell.id] for each in members)
            if (self._capacity.limit or devices) >= devices and is_known:
                kept_here = sum(place < kept for place in places)
                found = tight_order(list(map(self._shape, members)), devices, kept_here)
                for place, number in zip(places, found, strict=True):
                    ordered[place] = members[number]
        return ordered


def tight_order(shapes: Sequence[Shape], devices: int, kept: int = 0) -> list[int]:
    """Search for positions in `shapes`, in an order no worse than theirs. The same each time.

    The first `kept` stay where they are.
    """

    def end_and_cost(order: list[int]) -> tuple[float, float]:
        free_at = [0.0] * devices
        for number in order:
            count, seconds = shapes[number]
            free_at[:count] = [free_at[count - 1] + seconds] * count
            free_at.sort()
        # The mean falls with every gap that closes, also while the end stays where it is.
        end, cost = free_at[-1], free_at[-1] + fmean(free_at)
        # Without rounding, equals would change places for nothing.
        return round(end, 6), round(cost, 6)

    best = current = list(range(len(shapes)))
    if len(shapes) > _MOST_SEARCHED or all(each.devices == devices for each in shapes[kept:]):
        return best
    rng = random.Random(0)
    tries = min(_TRIES, _PLACEMENTS // len(shapes), len(shapes) ** 3)
    lowest = end_and_cost(best)
    current_cost = lowest[1]
    for left in range(tries, 0, -1):
        order = current.copy()
        a, b = rng.randrange(kept, len(shapes)), rng.randrange(kept, len(shapes))
        if left % 2:
            order.insert(a, order.pop(b))
        else:
            order[a], order[b] = order[b], order[a]
        end, cost = end_and_cost(order)
        if cost <= current_cost * (1 + _SLACK * left / tries):
            current, current_cost = order, cost
        if (end, cost) < lowest:
            best, lowest = order, (end, cost)
    return best

"""The order in which a run's cells ask for their devices, so that the last one ends soon."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from matrixkit.plan.needs import with_needs
from matrixkit.prepare.runtimes import Placement

# The search takes some 20 ms. More tries gain under half a per cent.
_TRIES, _PLACEMENTS = 2000, 60_000
# With more cells than this, the small ones fill the gaps in any order.
_MOST_SEARCHED = 200
# Early on, an order that is worse by this share is taken too, to get out of dead ends.
_SLACK = 0.01


class Shape(NamedTuple):
    devices: int
    seconds: float


def in_order(
    cells: Sequence[Placement], expected: Mapping[str, float | None], limit: int | None
) -> list[tuple[Placement, float]]:
    """Sort the cells by device time, most first, and rearrange each pool. Adds their weights.

    A cell's weight includes that of the heaviest chain of cells that wait for it.
    """
    usual = median([seconds for seconds in expected.values() if seconds] or [1.0])

    def shape(placement: Placement) -> Shape:
        devices = placement.resources.leased_count or placement.settings.nodes
        return Shape(devices, expected[placement.cell.id] or usual)

    waiting_chain: dict[str, float] = {}

    def weight(placement: Placement) -> float:
        devices, seconds = shape(placement)
        return devices * seconds + waiting_chain.get(placement.cell.id, 0.0)

    by_id = {each.cell.id: each for each in cells}
    needing = [each.cell for each in cells if each.cell.needs]
    for cell in reversed(with_needs(needing, {each.id: each for each in needing}.get)):
        for need in cell.needs:
            waiting_chain[need] = max(waiting_chain.get(need, 0.0), weight(by_id[cell.id]))

    ordered = sorted(cells, key=weight, reverse=True)
    weights = [weight(placement) for placement in ordered]
    pools: dict[Hashable, list[int]] = defaultdict(list)
    for place, placement in enumerate(ordered):
        # The search takes it that any cell can start at any time.
        is_connected = placement.cell.needs or placement.cell.id in waiting_chain
        if placement.resources.choices and not is_connected:
            pools[placement.machine_name, placement.resources.choices].append(place)
    for places in pools.values():
        members = [ordered[place] for place in places]
        devices = len(members[0].resources.choices)
        # The search knows of no limit but the devices, and a guess is not worth fitting.
        if (limit or devices) >= devices and any(expected[each.cell.id] for each in members):
            found = tight_order([shape(each) for each in members], devices)
            for place, number in zip(places, found, strict=True):
                ordered[place] = members[number]
    return list(zip(ordered, weights, strict=True))


def tight_order(shapes: Sequence[Shape], devices: int) -> list[int]:
    """Search for positions in `shapes`, in an order no worse than theirs. The same each time."""

    def cost(order: list[int]) -> float:
        free_at = [0.0] * devices
        for number in order:
            count, seconds = shapes[number]
            free_at[:count] = [free_at[count - 1] + seconds] * count
            free_at.sort()
        # The mean falls with every gap that closes, also while the end stays where it is.
        return free_at[-1] + fmean(free_at)

    best = current = list(range(len(shapes)))
    if len(shapes) > _MOST_SEARCHED or all(each.devices == devices for each in shapes):
        return best
    rng = random.Random(0)
    tries = min(_TRIES, _PLACEMENTS // len(shapes), len(shapes) ** 3)
    lowest = current_cost = cost(best)
    for left in range(tries, 0, -1):
        order = current.copy()
        a, b = rng.randrange(len(shapes)), rng.randrange(len(shapes))
        if left % 2:
            order.insert(a, order.pop(b))
        else:
            order[a], order[b] = order[b], order[a]
        found = cost(order)
        if found <= current_cost + lowest * _SLACK * left / tries:
            current, current_cost = order, found
            # By more than rounding, or equals would change places for nothing.
            if found < lowest * (1 - 1e-9):
                best, lowest = order, found
    return best

"""The search for an order, judged by the real granting of devices on a made-up clock."""

import random

from matrixkit.agent.granting import Lease, Request, grants
from matrixkit.run.packing import Shape, tight_order

DEVICES = tuple("01234567")


def makespan(shapes, order):
    now, waiting, held = 0, [shapes[number] for number in order], []
    while waiting:
        requests = [
            Request(str(n), DEVICES, each.devices, seconds=each.seconds, ticket=None if n else 1)
            for n, each in enumerate(waiting)
        ]
        if granted := next(grants(requests, held, now), None):
            end = now + waiting.pop(int(granted[0].name)).seconds
            held.append(Lease("", granted[1], end))
        else:
            now = min(lease.expected_end for lease in held)
            held = [lease for lease in held if lease.expected_end > now]
    return max(lease.expected_end for lease in held)


def test_mixed_cells_end_sooner_than_with_the_most_device_time_first():
    dice, plain, searched, bound = random.Random(0), 0, 0, 0
    for _ in range(20):
        shapes = [Shape(dice.choice([1, 1, 2, 2, 4, 8]), dice.randint(4, 12)) for _ in range(16)]
        shapes.sort(key=lambda each: -each.devices * each.seconds)
        order = tight_order(shapes, len(DEVICES))
        assert sorted(order) == list(range(16))
        plain += makespan(shapes, range(16))
        searched += makespan(shapes, order)
        bound += sum(each.devices * each.seconds for each in shapes) / len(DEVICES)

    assert searched / bound < 1.03 < 1.06 < plain / bound


def test_cells_keep_their_order_where_no_other_is_better():
    assert tight_order([Shape(2, 5.0)] * 9, 8) == list(range(9))
    assert tight_order([Shape(8, 0.3), Shape(8, 0.2), Shape(8, 0.1)], 8) == [0, 1, 2]
    assert tight_order([Shape(1, 1.0)], 8) == [0]

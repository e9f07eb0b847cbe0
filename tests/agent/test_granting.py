import pytest

from matrixkit.agent.granting import Lease, Request, grants

DEVICES = ("0", "1", "2", "3")
NOW = 100.0


def wants(name, count, **details):
    return Request(name, DEVICES, count, **details)


def holds(resources, seconds=None):
    return Lease("holder", tuple(resources), None if seconds is None else NOW + seconds)


def granted(requests, *held):
    return {request.name: "".join(got) for request, got in grants(requests, held, NOW)}


def test_tickets_go_in_order_and_before_those_without():
    requests = [wants("none", 2), wants("late", 2, ticket=9), wants("early", 2, ticket=3)]
    assert granted(requests) == {"early": "01", "late": "23"}


def test_devices_and_names_come_together_or_not_at_all():
    requests = [wants("both", 2, required=("x",)), wants("plain", 4)]
    assert granted(requests, holds("x")) == {"plain": "0123"}
    assert granted(requests) == {"both": "01x"}


@pytest.mark.parametrize(
    ("holder_left", "small_takes", "fills_in"),
    [(60, 59, True), (60, 61, False), (60, None, False), (None, 1, False), (-5, 1, False)],
)
def test_a_promised_device_is_lent_only_to_one_that_ends_in_time(
    holder_left, small_takes, fills_in
):
    requests = [wants("big", 4, ticket=1), wants("small", 1, seconds=small_takes, ticket=2)]
    assert ("small" in granted(requests, holds("01", holder_left))) is fills_in


@pytest.mark.parametrize(
    ("waiter", "held", "spare"),
    [
        (wants("waiter", 3, ticket=1), ["012"], 1),
        # Either holder may end first, and then the idle device is needed.
        (wants("waiter", 2, ticket=1), ["01", "2"], 0),
        (wants("waiter", 3, ticket=1), ["01"], 1),
        (wants("waiter", 4, ticket=1), ["0"], 0),
        # The device that it needs comes free with the name that it needs.
        (wants("waiter", 1, required=("x",), ticket=1), ["0x"], 3),
        (wants("waiter", 1, required=("x",), ticket=1), ["x"], 3),
    ],
)
def test_without_durations_what_a_waiter_cannot_use_is_still_given_out(waiter, held, spare):
    small = [wants(f"small{n}", 1) for n in range(4)]
    assert len(granted([waiter, *small], *map(holds, held))) == spare


def test_only_whole_groups_are_granted():
    pair = wants("pair", 2, groups=(("0", "1"), ("2", "3")))
    assert granted([pair], holds("0"), holds("3")) == {}
    assert granted([pair], holds("1")) == {"pair": "23"}

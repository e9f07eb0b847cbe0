"""A container's own time, from what its engine delivers around a suspension of 100 s."""

import pytest

from matrixkit.agent.timing import Timestamps

FLOOD = 200_000


def read(*events):
    """Each event is when it is read, and a number of bytes or timestamps. The last is the end."""
    now = 0.0
    timestamps = Timestamps(lambda: now)
    for number, event in enumerate(events, 1):
        now, what = event
        if isinstance(what, int):
            timestamps.add_output(what)
        else:
            timestamps.add([5000 + each for each in what], is_end=number == len(events))
    return timestamps


@pytest.mark.parametrize(
    ("events", "seconds"),
    [
        pytest.param([(100, FLOOD), (100, [40])], 40, id="ended unseen"),
        pytest.param([(100, FLOOD), (101, [101])], 0, id="blocked, no timestamps between"),
        pytest.param(
            [(100, [10]), (100, FLOOD), (100, [11]), (100, [12, 50, 100]), (101, [101])],
            10,
            id="blocked after 10 s",
        ),
        pytest.param([(100, 9), (100, [1, 100]), (100, FLOOD), (101, [101])], 0, id="overtaken"),
    ],
)
def test_time_spent_blocked_does_not_count(events, seconds):
    assert read((0, [0]), *events).seconds == seconds


def test_silence_is_measured_between_timestamps_with_no_output_between():
    events = [(100, [1]), (100, 5), (100, [2]), (100, [9]), (100, 5), (100, [10])]
    assert read((0, [0]), *events).longest_silence == 7

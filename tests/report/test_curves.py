"""The charts of the HTML report."""

import re

import pytest
from support.reporting import RecordBuilder, curve

from matrixkit.model.settings import Metric
from matrixkit.report.html.curves import SIZE, chart
from matrixkit.report.html.page import render
from matrixkit.report.invocation import Invocation


def places(path):
    return [(int(x), int(y)) for x, y in re.findall(r"(-?\d+),(-?\d+)", path)]


def test_a_long_curve_keeps_its_spikes_its_gaps_and_the_point_that_is_off():
    values = [1.0] * 20_000
    values[5000:5003] = [1.0, 1.5, 1.7]
    values[9001], values[12_001], values[15_001] = 3.0, -1.0, None
    drawn = chart("loss", curve(values, [1.0] * 20_000, first_off=5002), 50)
    heights = [y for _, y in places(drawn.plot.values)]
    assert len(heights) < 120
    assert len(set(heights)) == 5
    assert drawn.plot.values.count("M") == 2
    assert drawn.mark == ("point 5002", pytest.approx(25.5))
    assert round(drawn.plot.mark * SIZE / 100) in heights


@pytest.mark.parametrize(
    ("values", "golden", "first_off", "said"),
    [
        ([1.0, None], [1.0, 2.0], 2, "point 2: not a finite number; golden is 2 ± 1%"),
        ([1.0], [1.0, 2.0], 2, "point 2: absent"),
        ([], [1.0], 1, "point 1: absent"),
        ([1.0, 2.0], [1.0], 2, "point 2: 2; golden ends at point 1"),
        ([None], [], 1, "point 1: not a finite number"),
        ([1.7e308, -1.7e308], [-1.7e308, 0.0], 1, "point 1: 1.7e+308"),
        ([5e-324, 0.0], [0.0, 0.0], 1, "point 1: 5e-324"),
        ([1.0, 1.0 + 2e-16], [1.0, 1.0], 2, "point 2: 1.0000000000000002"),
    ],
)
@pytest.mark.parametrize("tolerance", ["1%", "0"])
def test_any_values_are_drawn_and_described(values, golden, first_off, said, tolerance):
    drawn = chart("loss", curve(values, golden, first_off=first_off, tolerance=tolerance), 50)
    assert said.replace("1%", tolerance) in drawn.summary
    assert 0 < drawn.mark[1] < 100
    assert all(0 <= x <= SIZE and -SIZE < y < 2 * SIZE for x, y in places(drawn.plot.values))


def test_the_cells_share_the_room_for_charts_and_red_ones_come_first(tmp_path):
    builder = RecordBuilder(tmp_path)
    curves = {f"m{n}": curve([1.0, 2.0], [1.0, 2.0]) for n in range(150)}
    settings = {"metrics": dict.fromkeys(curves, Metric(pattern=""))}
    for name, status in {"a": "passed", "b": "passed", "c": "failed"}.items():
        builder.add(name, status, curves=curves, settings=settings)
    page = "".join(render(builder.finish(), Invocation()))
    cells = page.split('<details class="cell"')[1:]
    assert [each.count('<figure class="curve">') for each in cells] == [150, 150, 100]
    assert 'data-status="failed"' in cells[0]
    assert "no room for 50 more charts" in cells[2]

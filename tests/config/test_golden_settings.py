"""The keys `every`, `tolerance` and `golden`, and the cells that a golden file selects."""

import os

import pytest
from support.planning import planned, refusal

from matrixkit.model.tolerance import Tolerance
from matrixkit.plan.changes import Changes


def suite(golden=None, **keys):
    metrics = {"loss": {"pattern": r"loss (\S+)", **keys}}
    return {"run": "true", "metrics": metrics, **({"golden": golden} if golden else {})}


@pytest.mark.parametrize(
    ("tolerance", "golden", "passing", "failing"),
    [
        ("0.1", 1.0, [1.1, 0.9], [1.1000001, 0.8999999]),
        ("1%", 2.3, [2.323, 2.277], [2.3230001, 2.2769999]),
        ("10%", -0.7, [-0.77, -0.63], [-0.78, 0.7]),
        ("1%", 0.0, [0.0, -0.0], [1e-300]),
        ("0", 0.3, [0.3], [0.1 + 0.2]),
        ("1", 1e308, [1e308], [-1e308]),
    ],
)
def test_a_value_exactly_on_the_limit_passes(tolerance, golden, passing, failing):
    limit = Tolerance.parse(tolerance)
    assert [each for each in passing + failing if limit.allows(each, golden)] == passing


def test_layers_and_axes_give_the_keys(checkout):
    text = """
        defaults: {metrics: {loss: {pattern: 'loss (.+)', tolerance: 1e-2}}}
        suites:
          s:
            run: "true"
            golden: "./golden/${{ matrix.m }}.json"
            matrix:
              m:
                a:
                b: {metrics: {loss: {every: yes, tolerance: 1.50 %}}}
                c: {metrics: {loss: {tolerance: 0}}}
                d: {metrics: {loss: {tolerance: }}}
                e: {golden: }
    """
    settings = [cell.settings for cell in planned(checkout, text).cells.values()]
    assert [(s.golden, s.metrics["loss"].every, s.metrics["loss"].tolerance) for s in settings] == [
        ("golden/a.json", False, "0.01"),
        ("golden/b.json", True, "1.5%"),
        ("golden/c.json", False, "0"),
        ("golden/d.json", False, None),
        (None, False, "0.01"),
    ]
    assert [each.caveats for each in settings] == [
        *([], [], []),
        ["nothing is compared with golden/d.json, as no metric has a tolerance"],
        ["the tolerance of the metric 'loss' has no effect in a cell without golden"],
    ]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        *(
            (suite(tolerance=each), "is not a tolerance")
            for each in ("-1", "-1%", "nan", "inf%", "1%%", "%", "0,5", "true")
        ),
        (suite(every="often"), "neither true nor false"),
        (suite(pattern=r"(\d+) (\S+)"), "(?P<step>...)"),
        (suite(pattern=r"(?P<step>\d+) (a) (b)"), "more than one group"),
        (suite("../g.json"), "outside the project"),
        (suite("golden/$MATRIX_MODEL.json"), "${{ matrix.NAME }}"),
        *((suite(each), "not a file in") for each in (True, ".", "golden/", "~/g.json")),
    ],
)
def test_a_mistake_is_refused(checkout, settings, said):
    assert said in refusal(checkout, suites={"s": settings})


def test_a_changed_golden_file_selects_its_cell_whatever_only_if_changed_says(checkout):
    checkout.write({"data/real.json": "{}", "other.json": "{}"})
    os.symlink("data/real.json", checkout.root / "link.json")
    suites = {"linked": suite("link.json"), "deleted": suite("gone.json")}
    project = planned(checkout, defaults={"only_if_changed": ["src/", "!*.json"]}, suites=suites)

    def selected(path):
        return [
            name for name, cell in project.cells.items() if Changes(project, [path]).reason(cell)
        ]

    assert selected("data/real.json") == selected("link.json") == ["linked"]
    assert selected("gone.json") == ["deleted"]
    assert selected("other.json") == []

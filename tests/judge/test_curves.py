"""Metrics that are checked at every point, and the golden files that they are compared with."""

import json
import os

import pytest

from matrixkit.agent.masking import Secrets
from matrixkit.judge.curve_scan import MAX_POINTS
from matrixkit.judge.golden_file import MAX_BYTES, GoldenValues, golden_values
from matrixkit.judge.output_checks import check_output
from matrixkit.model.settings import Metric, Settings
from matrixkit.source.frozen import freeze
from matrixkit.source.listing import list_source

LOSS = r"loss (\S*)"


def checked(output, golden=None, secrets=(), **keys):
    if not isinstance(output, str):
        output = "".join(f"it {10 * n} loss {each}\n" for n, each in enumerate(output, 1))
    metric = Metric(**{"pattern": LOSS, "tolerance": golden and "1%", **keys})
    settings = Settings(metrics={"loss": metric}, golden=golden and "g.json")
    values = GoldenValues({"loss": golden} if golden else {})
    return check_output([output.encode()], Secrets(secrets), settings, golden=values)


def verdict(checks):
    return checks.violation() or checks.golden_violation("accept")


@pytest.mark.parametrize(
    ("printed", "keys", "first_off", "said", "can_accept"),
    [
        ([3, 2.5, 9], {}, 2, "point 2 of 3 is 2.5, not within 1% of 2; the log says: it 20 ", True),
        ([3, 2], {}, 3, "point 3 of 3 is absent, as the output ends with point 2", True),
        ([3, 2, 1, 1], {}, 4, "point 4 of 4 is 1, but the golden values end with point 3", True),
        ([3, "nan", 1], {}, 2, "point 2 of 3 is 'nan'", False),
        ([3, "-inf", 1], {}, 2, "point 2 of 3 is '-inf'", False),
        (["", 2, 1], {}, 1, "point 1 of 3 is ''", False),
        ([4, 2, "nan"], {}, 1, "is 4, not within 1% of 3; then point 3 of 3 is 'nan'", False),
        ([], {}, 1, "was never printed", False),
        ([3, 2, 1], {"every": True, "max": 2.5}, 1, "1 of 3 is 3, above its max of 2.5", False),
        ([3, 2, 1], {"every": True, "min": 2.5}, 2, "2 of 3 is 2, below its min of 2.5", False),
        ([3, 2, 1], {"min": 2.5}, None, "loss is 1, below its min", False),
    ],
)
def test_the_reason_names_the_first_point_that_is_off(printed, keys, first_off, said, can_accept):
    checks = checked(printed, [3.0, 2.0, 1.0], **keys)
    outcome = verdict(checks)
    assert (outcome.status.value, outcome.cause) == ("failed", "metric")
    assert said in outcome.reason
    assert checks.curves["loss"].first_off == first_off
    assert ("accept" in (outcome.fix or "")) == can_accept


def test_bounds_hold_only_for_the_last_point_without_every():
    assert verdict(checked([3.03, 1.98, 1], [3.0, 2.0, 1.0], max=1)) is None
    assert verdict(checked(["nan", 9, 1], max=1)) is None
    assert "point 2 of 3 is 9" in verdict(checked([1, 9, 1], max=1, every=True)).reason


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        (r"it (?P<step>\d+) loss (\S+)", "point 1 of 2 (step 10) is 7,"),
        (r"loss (\S+)\nit (?P<step>\d+)", "point 1 of 1 (step 20) is 7,"),
        (r"(?:never (?P<step>\d+))? loss (\S+)", "point 1 of 2 is 7,"),
        (r"it (?P<step>\d+)", "point 1 of 2 is 10,"),
    ],
)
def test_a_second_group_names_the_step(pattern, said):
    assert said in verdict(checked([7, 8], pattern=pattern, every=True, max=1)).reason


def test_a_long_line_is_quoted_by_its_start_and_its_value():
    line = f"iteration 70/100 | {'samples: 1 | ' * 50}loss 9 | {'norm: 1 | ' * 50}"
    reason = verdict(checked(line, [1.0])).reason
    assert "says: iteration 70/100" in reason
    assert "| loss 9 |" in reason


def test_metrics_that_share_a_pattern_keep_their_own_rules():
    metrics = {
        name: Metric(pattern=LOSS, every=True, max=top) for name, top in [("a", 9), ("b", 1)]
    }
    checks = check_output([b"loss 2\rloss 1\r"], Secrets(), Settings(metrics=metrics))
    assert [(each.values, each.first_off) for each in checks.curves.values()] == [
        ([2, 1], None),
        ([2, 1], 1),
    ]


def test_a_value_that_holds_a_secret_is_judged_but_neither_stored_nor_shown():
    output = "é loss 1.5\né loss 86753.09 key-123456789\nloss 1\nloss 2.186753.09\nloss 21\n"
    checks = checked(output, secrets=["86753.09", "key-123456789", "1"], every=True, max=99)
    assert checks.curves["loss"].values == [1.5, None, None, None, 21]
    assert "is ***, above its max of 99; the log says: é loss *** ***" in verdict(checks).reason
    assert "hold a secret" in checks.warnings[0]


def test_bounds_hold_past_the_points_that_are_stored():
    checks = checked("loss 1\n" * (MAX_POINTS + 5) + "loss 3\nloss 1\n", every=True, max=2)
    curve = checks.curves["loss"]
    assert (curve.points, len(curve.values)) == (MAX_POINTS + 7, MAX_POINTS)
    assert f"point {MAX_POINTS + 6} of {MAX_POINTS + 7} is 3" in verdict(checks).reason


def test_too_many_points_cannot_be_accepted():
    outcome = verdict(checked("loss 1\n" * (MAX_POINTS + 1), [1.0]))
    assert "the limit is 250,000" in outcome.reason


def read(root, path="g.json"):
    settings = Settings(golden=path, metrics={"loss": Metric(pattern=LOSS, tolerance="0")})
    return golden_values(settings, freeze(list_source(root)), root)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_golden_file_reads_however_it_was_saved(tmp_path, encoding):
    text = '{\r\n"note": "é",\r\n"loss": [1, 2.5e-1]\r\n}\r\n'
    (tmp_path / "g.json").write_bytes(text.encode(encoding))
    assert read(tmp_path) == ({"loss": [1, 0.25]}, None)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        *((each, "has no values for the metric loss") for each in ("", "{}", '{"loss": []}')),
        *(
            (f'{{"loss": [1, {each}]}}', "at point 2")
            for each in ("NaN", "1e999", "null", "true", '"2"', "[2]", "9" * 400)
        ),
        ('{"loss": 2.5}', "not a list"),
        ("[1, 2]", "not a mapping"),
        ('{"loss": [1,\n]}', "g.json: "),
        ('{"loss": [1], "loss": [2]}', "'loss' more than once"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        pytest.param(json.dumps({"loss": [0] * (MAX_POINTS + 1)}), "250,000 points", id="long"),
    ],
)
def test_a_golden_file_without_usable_values_says_why(tmp_path, content, said):
    (tmp_path / "g.json").write_text(content)
    values = read(tmp_path)
    assert not values.by_metric
    assert said in values.error.problem


def test_the_golden_file_must_be_in_the_source(checkout):
    root = checkout.root
    content = '{"loss": [1]}'
    checkout.write({"data/g.json": content, ".gitignore": "hid.json", "hid.json": content}).commit()
    (root.parent / "out.json").write_text(content)
    for link, target in {"in": "data", "out.json": "../out.json", "loop": "loop"}.items():
        os.symlink(target, root / link)
    with (root / "large.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)

    assert read(root, "large.json").error.detail.endswith("over the limit of 32 MiB")
    (root / "large.json").unlink()
    assert read(root, "in/g.json") == ({"loss": [1]}, None)
    for path, said in {
        "out.json": "leaves the source",
        "loop": "leaves the source",
        "hid.json": "git ignores",
        "data": "is a folder",
        "data/g.json/x": "is absent",
    }.items():
        assert said in read(root, path).error.problem

import pytest

from matrixkit.model.errors import UsageError
from matrixkit.plan import patterns

IDS = ["py/3.1", "py/3.10", "unit", "unit/slow", "units/a", "m/a[1]/x", "m/a1/x", "m/*", "m/b/x"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("py/3.1", ["py/3.1"]),
        ("py/3.1?", ["py/3.10"]),
        ("py", ["py/3.1", "py/3.10"]),
        ("py/", ["py/3.1", "py/3.10"]),
        ("examples(py/*)", ["py/3.1", "py/3.10"]),
        ("unit", ["unit"]),
        ("unit*", ["unit", "unit/slow", "units/a"]),
        ("uni?", ["unit"]),
        ("*x", ["m/a[1]/x", "m/a1/x", "m/b/x"]),
        ("m/a[1]/x", ["m/a[1]/x"]),
        ("m/a[1]", ["m/a[1]/x"]),
        ("m/[!a]/x", ["m/b/x"]),
        ("m/*", ["m/*"]),
        ("p", []),
        ("PY", []),
        ("", []),
    ],
)
def test_what_a_pattern_matches(pattern, expected):
    assert patterns.matches(pattern, IDS) == expected


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [("unit/slwo", "id is unit/slow;"), ("3.10", "id is py/3.10;"), ("*/b", "m/b/x; add /*")],
)
def test_a_pattern_that_matches_nothing_is_an_error_even_beside_a_good_one(pattern, fix):
    with pytest.raises(UsageError, match="no cell matches") as caught:
        patterns.select(["py", pattern], IDS)
    assert fix in caught.value.fix

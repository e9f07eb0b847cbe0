"""Globs with too many alternatives."""

import pytest


@pytest.mark.parametrize("more", ["", ", ref: main"])
def test_too_many_alternatives_in_inputs_are_a_config_error(checkout, more):
    step = "{run: 'true', inputs: '{1..99999}.txt'}"
    checkout.configure(f"suites:\n  s: {{host: true, run: 'true', setup: {step}{more}}}")

    said = checkout.run().exits(2).err

    assert "matrixkit.yaml:2" in said
    assert "{1..99999}.txt has too many alternatives" in said


def test_the_limit_is_for_each_pattern_and_not_for_all_together(checkout):
    step = {"run": "test -e 1.txt", "inputs": ["{1..900}.txt", "{1..900}.csv"]}
    checkout.configure(suites={"s": {"host": True, "run": "true", "setup": step}})

    checkout.write({"1.txt": "", "1.csv": ""}).run().exits(0)

"""`run CELL -- ARGS`, the names of runs, and the options that shape a report."""

import json
import re
import shlex
import sys

import pytest

from matrixkit.model.settings import ScriptStep, Settings
from matrixkit.report import one_test

PYTEST = f"{shlex.quote(sys.executable)} -m pytest -q -p no:cacheprovider"
TESTS = """
import pytest

def test_model(): assert 0
def test_model_saves(): pass
def test_load(): assert 0
def test_load_twice(): pass

@pytest.mark.parametrize("shape", ["(1, 2)", "(1, 2) wide"])
def test_shape(shape): assert "wide" in shape
"""


def test_arguments_are_for_this_once(checkout):
    run = {"run": ['printf "<%s>" "$@"', "test $# -gt 1"], "args": ["own"]}
    checkout.configure(suites={"a": run, "two": {"run": "true; true", "manual": True}})
    checkout.run().exits(1)
    words = ["-x", "a b", "$HOME", "${{ matrix.x }}", "--", "--help", ""]
    printed = "<own>" + "".join(f"<{word}>" for word in words)

    assert printed in checkout.run("a", "--", *words).exits(0).out

    assert checkout.cells()["a"]["trend"] is None
    assert checkout.ids("--failed") == ["a"]
    why = json.loads(checkout.matrixkit("why", "a", "--json").out)
    assert (why["status"], why["last_pass"]) == ("failed", None)
    assert printed in checkout.matrixkit("repro", "a", "--from", "latest").exits(0).out
    assert "<own><-k><b>" in checkout.nox("-s", "examples(a)", "--", "--", "-k", "b").exits(0).out
    assert '"$@"' in checkout.run("two", "--", "-x").exits(2).err
    checkout.configure(notify=[{"slack": "HOOK"}], suites={"a": run})
    message = checkout.matrixkit("notify", "--dry-run").exits(0).out
    assert "FAILED" in message
    assert "earlier run" not in message
    # As in earlier releases, this names a cell.
    checkout.run("--", "a").exits(1)
    assert checkout.cells()["a"]["trend"] == "still"
    assert "-- -k b" in checkout.run("a", "-k", "b").exits(2).err


@pytest.mark.parametrize(
    ("options", "test", "hint"),
    [
        ("--deselect nothing tests", "test_load", "-k 'test_load and not test_load_twice'"),
        ("-x tests", "test_load", "-p matrixkit_only"),
        ("tests", "test_shape[(1, 2)]", "-p matrixkit_only"),
    ],
)
def test_the_hint_for_one_test_runs_only_that(checkout, options, test, hint):
    # Only the wanted test fails.
    source = TESTS.replace("test_model(): assert 0", "test_model(): pass")
    if test != "test_load":
        source = source.replace("assert 0", "pass")
    checkout.write({"tests/test_model.py": source})
    checkout.configure(suites={"unit": {"run": f"{PYTEST} {options}"}})
    line = re.search(r"1 test: .* run (unit .*)", checkout.run().exits(1).out)[1]
    assert hint in line

    checkout.run(*shlex.split(line)).exits(1)

    tests = checkout.cells()["unit"]["tests"]
    assert (tests["passed"], tests["failed"]) == (0, 1)
    assert tests["failures"][0]["name"] == f"tests/test_model.py::{test}"


@pytest.mark.parametrize(
    ("wanted", "others", "expression"),
    [
        ("t/test_a.py::test_b[fp16]", ["t/test_a.py::test_b[fp32]"], "test_b[fp16]"),
        ("t/test_a.py::test_x", ["t/test_b.py::test_x"], "test_a.py and test_x"),
        ("t/test_a.py::TestA::test_x", ["t/test_a.py::TestB::test_x"], "TestA and test_x"),
        ("t/test_a.py::test_x", ["u/test_a.py::test_x"], None),
        ("t/test_ab.py::test_ab", ["t/test_ab.py::test_a"], None),
        ("t/test_a.py::test_x[A]", ["t/test_a.py::test_x[a]"], None),
    ],
)
def test_k_is_offered_only_where_it_fits_one_test(wanted, others, expression):
    assert one_test._expression(wanted, [wanted, *others]) == expression


@pytest.mark.parametrize(
    ("scripts", "fits"),
    [
        (["uv run --with pytest pytest tests"], True),
        (["A=1 torchrun --nproc-per-node 2 -m pytest"], True),
        (['pip install pytest\npytest tests "$@"'], True),
        (["ruff check .", 'pytest "$@"'], True),
        (['ruff check . "$@"', 'pytest "$@"'], False),
        (['pytest a "$@" && pytest b "$@"'], False),
        (["cd a && pytest"], False),
        (["make pytest"], False),
    ],
)
def test_the_hint_needs_one_pytest_that_gets_the_arguments(scripts, fits):
    steps = tuple(ScriptStep(name=text, run=(text,)) for text in scripts)
    assert bool(one_test._pytest_command(Settings(steps=steps))) is fits


def test_names_of_runs_files_and_quiet(checkout, tmp_path):
    checkout.configure(suites={"good": {"run": "echo chatter"}, "bad": {"run": "exit 1"}})
    green = checkout.run("good", "-q").exits(0)
    assert re.fullmatch(r"PASSED  1 cell: .*\n", green.text)
    red = checkout.matrixkit("-q", "run").exits(1)
    assert "failed bad" in red.out
    assert "good" not in red.text
    second, first = (each["run"] for each in json.loads(checkout.matrixkit("runs", "--json").out))

    assert checkout.report("latest")["run"] == second
    assert checkout.report(first[-6:])["run"] == checkout.report(first[:-1])["run"] == first
    assert "fits 2 runs" in checkout.matrixkit("report", first[:2]).exits(2).err
    assert checkout.ids("--failed", "--from", "latest") == ["bad"]

    assert checkout.matrixkit("report", "-o", tmp_path / "new/r.json").exits(1).out == ""
    assert json.loads((tmp_path / "new/r.json").read_text())["run"] == second
    browser = f"{sys.executable} -c \"import sys; open('opened', 'w').write(sys.argv[1])\" %s"
    page = tmp_path / "page"
    checkout.matrixkit("report", "--open", "-o", page, env={"BROWSER": browser}).exits(1)
    assert (checkout.root / "opened").read_text() == page.as_uri()
    assert page.read_text().startswith("<!doctype html>")


def test_v_prints_the_output_of_several_cells(checkout):
    checkout.configure(suites={"say": {"run": "echo said $MATRIX_N", "matrix": {"n": [1, 2]}}})

    assert {"said 1", "said 2"} <= set(checkout.run("-v").exits(0).out.splitlines())


def test_why_and_blame_against_a_sibling(checkout):
    matrix = {"size": ["small", "large"], "kind": ["fast", "slow"]}
    checkout.configure(suites={"t": {"run": 'test "$MATRIX_KIND" = fast', "matrix": matrix}})
    checkout.run().exits(1)
    words = ("t/large/slow", "--against-cell", "t/small/fast", "--json")

    changes = json.loads(checkout.matrixkit("why", *words).exits(0).out)["changes"]
    found = json.loads(checkout.matrixkit("blame", *words, "--repeat", 1).exits(0).out)

    assert [each["name"] for each in changes] == ["matrix.kind", "matrix.size"]
    assert found["culprit"] == changes[0]
    red = checkout.matrixkit("why", "t/large/slow", "--against-cell", "t/small/slow")
    assert "did not pass" in red.exits(2).err

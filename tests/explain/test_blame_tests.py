"""`blame` runs only the tests that failed, as long as they tell the same story as the cell."""

import json
import sys

TESTS = """
    import lib

    def test_first():
        lib.prepare()

    def test_answer():
        assert lib.answer() == 42

    def test_last():
        pass
"""
GOOD = "def prepare(): pass\ndef answer(): return 42\n"


def blamed(checkout, *later_commits):
    """Returns the commits after the good one, the finding, and the tests that each trial passed."""
    # Behind a script, which takes no arguments.
    files = {"ci.sh": f"{sys.executable} -m pytest -q\n", "test_it.py": TESTS, "lib.py": GOOD}
    checkout.write(files).configure(suites={"s": {"host": True, "run": "bash ci.sh"}}).commit()
    checkout.run().exits(0)
    commits = [checkout.write(files).commit() for files in later_commits]
    checkout.run().exits(1)
    found = json.loads(checkout.matrixkit("blame", "s", "--json").exits(0).out)
    results = sorted(checkout.root.glob(".matrixkit/blame/runs/*/cells/*/result.json"))
    tests = [json.loads(path.read_text())["result"]["attempts"][0]["tests"] for path in results]
    return commits, found, [each.get("passed", 0) + each.get("failed", 0) for each in tests]


def test_only_the_failing_test_runs_until_the_culprit_is_confirmed(checkout):
    broken = {"lib.py": GOOD.replace("42", "41")}
    commits, found, tests_run = blamed(checkout, {}, {}, broken, {})

    assert found["culprit"]["after"] == commits[2]
    assert tests_run == [1] * 6 + [3]


def test_a_test_that_fails_only_after_another_gets_the_whole_cell(checkout):
    polluting = "seen = []\ndef prepare(): seen.append(1)\ndef answer(): return 42 - len(seen)\n"
    commits, found, tests_run = blamed(checkout, {"lib.py": polluting})

    assert found["culprit"]["after"] == commits[0]
    assert (tests_run[0], set(tests_run[1:])) == (1, {3})


def test_a_commit_that_lacks_the_test_runs_whole(checkout):
    added = {"test_new.py": "def test_new():\n    assert False\n"}
    commits, found, tests_run = blamed(checkout, added)

    assert found["culprit"]["after"] == commits[0]
    assert tests_run == [1, 3, 3, 1, 4]

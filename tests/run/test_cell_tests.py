"""What a cell's tests do to its status, through the command line."""

import sys

import pytest
from support.nox_releases import fetched

PYTEST = f"{sys.executable} -m pytest -p no:cacheprovider"
SOURCES = {
    "test_mixed.py": """
        def test_good(): pass
        def test_bad(): assert 0.71 > 0.8
    """,
    "test_skips.py": """
        import pytest
        @pytest.mark.skip(reason="no GPU")
        @pytest.mark.parametrize("size", [1, 2])
        def test_gpu(size): pass
    """,
    "test_import.py": "import pytest\npytest.importorskip('no_such_package')",
    "test_known.py": "import pytest\n@pytest.mark.xfail\ndef test_known(): assert False",
    "test_hub.py": """
        def test_bug(): raise RuntimeError("shapes differ")
        def test_own_server(): raise ConnectionRefusedError(111, "Connection refused")
        def test_hub(): raise OSError("503 Server Error for url: https://huggingface.co/api/x")
    """,
    "unready/conftest.py": "import no_such_package",
    "test_quits.py": "import os\nos._exit(0)",
    "test_dies.py": "import os\ndef test_dies(): os.kill(os.getpid(), 9)",
}


def configure(checkout, suites, **defaults):
    suites = {name: {"run": s} if isinstance(s, str) else s for name, s in suites.items()}
    defaults = {"host": True, "infra_retries": 0, **defaults}
    return checkout.write(SOURCES).configure(defaults=defaults, suites=suites)


def test_tests_decide_a_cells_status(checkout):
    suites = {
        "hidden": f"{PYTEST} test_mixed.py || true",
        "quiet": f"{PYTEST} test_mixed.py > /dev/null",
        "off": {"run": f"{PYTEST} test_mixed.py || true", "collect_tests": False},
        "skips": f"{PYTEST} test_skips.py",
        "import": f"{PYTEST} test_import.py",
        "cut": {"run": [f"{PYTEST} test_import.py", "echo more"]},
        "unseen": f"env -i {PYTEST} test_mixed.py -k good",
        "none": f"{PYTEST} test_mixed.py -k nothing",
        "known": f"{PYTEST} test_known.py",
        "outage": f"{PYTEST} test_hub.py::test_hub",
        "bug-first": f"{PYTEST} test_hub.py -k 'not own_server'",
        "refused-first": f"{PYTEST} test_hub.py -k 'not bug'",
        "dies": f"{PYTEST} test_dies.py || true",
        "quits": f"{PYTEST} test_quits.py",
        "lists": f"{PYTEST} --collect-only test_mixed.py",
        "broken": {"run": "echo '<testsuite><testcase' > out.xml", "junit": "*.xml"},
        "unwritten": {"run": "true", "junit": "*.xml"},
    }

    configure(checkout, suites).run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "hidden": ("failed", "test"),
        "quiet": ("failed", "test"),
        "off": ("passed", None),
        "skips": ("skipped", "no-tests"),
        "import": ("skipped", "no-tests"),
        "cut": ("failed", "no-tests"),
        "unseen": ("passed", None),
        "none": ("failed", "no-tests"),
        "known": ("passed", None),
        "outage": ("error", "hub"),
        "bug-first": ("failed", "test"),
        "refused-first": ("failed", "test"),
        "dies": ("failed", "test"),
        "quits": ("failed", "no-tests"),
        "lists": ("passed", None),
        "broken": ("failed", "junit"),
        "unwritten": ("passed", None),
    }
    reason = "test_mixed.py::test_bad failed: assert 0.71 > 0.8 (test_mixed.py:2 in test_bad)"
    assert cells["hidden"]["reason"] == cells["quiet"]["reason"] == reason
    assert cells["skips"]["reason"] == "all 2 tests were skipped: no GPU"
    assert cells["bug-first"]["reason"].startswith(
        "2 tests failed; test_hub.py::test_bug: RuntimeError: shapes differ"
    )
    assert cells["broken"]["reason"].startswith("the JUnit file out.xml is cut short")
    assert "its results were not collected" in cells["unseen"]["warnings"][0]
    assert cells["unwritten"]["warnings"] == ["it wrote no JUnit file that matches *.xml"]


def test_a_pytest_that_gives_no_results_is_not_green(checkout):
    good = f"{PYTEST} test_mixed.py -k good"
    suites = {
        "conftest": f"{PYTEST} unready || true",
        "path": f"{PYTEST} test_absent.py || true",
        "option": f"{PYTEST} --no-such-option || true",
        "fallback": f"{PYTEST} --no-such-option || {good}",
        "help": f"{PYTEST} --help",
        "unseen-failure": f"env -i {PYTEST} test_mixed.py || true",
        "unseen-skips": f"env -i {PYTEST} test_skips.py",
        "partly-seen": f"{good}; env -i {PYTEST} test_mixed.py || true",
    }

    configure(checkout, suites).run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        **dict.fromkeys(["conftest", "path", "option"], ("failed", "no-tests")),
        **dict.fromkeys(["fallback", "help", "partly-seen"], ("passed", None)),
        "unseen-failure": ("failed", "test"),
        "unseen-skips": ("skipped", "no-tests"),
    }
    assert "ended in an error of its own" in cells["fallback"]["warnings"][0]
    assert "ended with: 1 failed, 1 passed" in cells["partly-seen"]["warnings"][0]


def test_tests_that_tox_runs_are_collected(checkout, tmp_path):
    tox = fetched(["tox"], tmp_path / "tox")
    settings = f"""
        [testenv]
        skip_install = true
        allowlist_externals = *
        commands = - {PYTEST} test_mixed.py
    """
    run = f'PYTHONPATH="$PYTHONPATH:{tox}" {sys.executable} -m tox -e py'
    suite = {"run": run, "env": {"VIRTUALENV_NO_SEED": "1"}}

    configure(checkout.write({"tox.ini": settings}), {"tox": suite}).run().exits(1)

    tests = checkout.cells()["tox"]["tests"]
    assert (tests["passed"], tests["failed"]) == (1, 1)


def test_a_pytest_in_ready_or_the_teardown_is_not_counted(checkout):
    good = f"{PYTEST} test_mixed.py -k good"
    suites = {
        "teardown-fails": {"run": "true", "teardown": f"{PYTEST} test_mixed.py"},
        "others-pass": {
            "services": {"api": {"run": "sleep 600", "ready": good}},
            "run": f"{PYTEST} test_skips.py",
            "teardown": good,
        },
    }

    configure(checkout, suites).run().exits(0)

    cells = checkout.cells()
    assert cells["teardown-fails"]["status"] == "passed"
    (warning,) = cells["teardown-fails"]["warnings"]
    assert warning.startswith("its teardown failed")
    assert cells["others-pass"]["status"] == "skipped"


def test_a_gpu_cell_whose_tests_all_skip_fails_only_where_hardware_is_required(checkout):
    suites = {"gpu": {"run": f"{PYTEST} test_skips.py", "accelerator": "card", "retries": 1}}
    checkout.write(SOURCES).configure(
        defaults={"host": True}, accelerators={"card": {"ids": [0]}}, suites=suites
    )

    checkout.run().exits(3)
    cell = checkout.cells()["gpu"]
    assert (cell["status"], cell["attempts"]) == ("skipped", 1)

    checkout.run("--require-hardware").exits(1)
    assert checkout.cells()["gpu"]["cause"] == "no-tests"


def test_each_test_has_a_history_here_and_in_ci(checkout, tmp_path):
    report = """
        import os
        result = {"F": "<failure message='wrong'/>", "P": ""}
        letters = os.environ["RESULTS"].split()[int(os.environ["MATRIXKIT_ATTEMPT"]) - 1]
        cases = [f"<testcase name='{name}'>{result[letter]}</testcase>"
                 for name, letter in zip("abcd", letters) if letter != "-"]
        open("out.xml", "w").write(f"<testsuite>{''.join(cases)}</testsuite>")
    """
    suite = {"run": "python report.py", "junit": "out.xml", "pass_env": "RESULTS", "retries": 1}
    configure(checkout.write({"report.py": report}), {"s": suite})

    def trends(*words):
        failures = checkout.cells(*words)["s"]["tests"]["failures"]
        return {each["name"]: (each["trend"], each["flaky"]) for each in failures}

    # In the second run, c does not run, and d passes when the cell is tried again.
    against = []
    for number, results in enumerate(["FFFP FFFP", "FP-F FP-P", "FFFF FFFF"]):
        record = tmp_path / f"records/{number}"
        checkout.run("--output", record, env={"RESULTS": results}).exits(1)
        if number == 0:
            assert trends() == dict.fromkeys("abc", (None, False))
        if number == 1:
            assert checkout.cells()["s"]["tests"]["flaky"] == ["d"]
        if number < 2:
            handed_on = tmp_path / f"history-{number}"
            checkout.matrixkit("ci", "history", record, *against, "--output", handed_on).exits(0)
            against = ["--against", handed_on]

    expected = {
        "a": ("still", False),
        "b": ("new", True),
        "c": ("still", False),
        "d": ("new", True),
    }
    assert trends() == expected
    assert trends(record, *against) == expected
    assert trends(record, "--against", tmp_path / "records") == expected
    assert trends(record, "--against", tmp_path / "history-0")["b"] == ("still", False)


@pytest.mark.parametrize("count", [1, 20_000])
def test_only_large_results_are_copied_out_by_the_engine(checkout, python_image, count):
    cases = "".join(f'<testcase name="t{number}"/>' for number in range(count))
    suite = {"image": python_image, "run": "cp given out.xml", "junit": "out.xml"}
    checkout.write({"given": f"<testsuite>{cases}</testsuite>"}).configure(suites={"s": suite})
    checkout.run("-v").exits(0)

    assert checkout.cells()["s"]["tests"]["passed"] == count
    debug_log = checkout.debug_log().read_text()
    assert ("the engine copies the results" in debug_log) == (count > 1)

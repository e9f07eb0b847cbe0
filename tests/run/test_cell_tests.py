"""What a cell's tests do to its status, through the command line."""

import sys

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
        def test_hub(): raise OSError("503 Server Error for url: https://huggingface.co/api/x")
    """,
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
        "cut": [f"{PYTEST} test_import.py", "echo more"],
        "none": f"{PYTEST} test_mixed.py -k nothing",
        "known": f"{PYTEST} test_known.py",
        "outage": f"{PYTEST} test_hub.py::test_hub",
        "bug-first": f"{PYTEST} test_hub.py",
        "dies": f"{PYTEST} test_dies.py || true",
        "broken": {"run": "echo '<testsuite><testcase' > out.xml", "junit": "*.xml"},
        "unwritten": {"run": "true", "junit": "*.xml"},
    }
    suites["cut"] = {"run": suites["cut"]}

    configure(checkout, suites).run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "hidden": ("failed", "test"),
        "quiet": ("failed", "test"),
        "off": ("passed", None),
        "skips": ("skipped", "no-tests"),
        "import": ("skipped", "no-tests"),
        "cut": ("failed", "no-tests"),
        "none": ("failed", "no-tests"),
        "known": ("passed", None),
        "outage": ("error", "hub"),
        "bug-first": ("failed", "test"),
        "dies": ("failed", "test"),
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
    assert cells["unwritten"]["warnings"] == ["it wrote no JUnit file that matches *.xml"]

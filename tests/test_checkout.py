"""What a new machine relies on in this repository: the lock file, and the fetching of tools."""

import re
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import tools
from support.images import REPOSITORY

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytest_plugins = ["pytester"]

LOCK = (REPOSITORY / "requirements-dev.txt").read_text()
# Each pin, with the hashes and the comments under it.
ENTRIES = re.findall(r"^(\w.*?) \\\n((?: +.*\n)+)", LOCK, re.MULTILINE)
RENEW = "requirements-dev.txt is out of date; run: ./dev nox -s lock"


def declared():
    pyproject = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    project = pyproject["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    groups.append(pyproject["build-system"]["requires"])
    return [Requirement(line) for group in groups for line in group]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_lock_file_has_a_version_that_pyproject_allows_of_everything(python):
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    pinned = {}
    for pin in (Requirement(line) for line, _ in ENTRIES):
        if pin.marker is None or pin.marker.evaluate(machine):
            [exact] = pin.specifier
            assert exact.operator == "=="
            pinned[pin.name] = exact.version
    for wanted in declared():
        if wanted.marker is None or wanted.marker.evaluate(machine):
            version = pinned.get(canonicalize_name(wanted.name))
            assert version, f"{wanted}: {RENEW}"
            assert version in wanted.specifier, f"{wanted}: {RENEW}"


def test_the_lock_file_keeps_nothing_that_pyproject_has_dropped():
    direct = {Requirement(line).name for line, rest in ENTRIES if "(pyproject.toml)" in rest}
    assert direct == {canonicalize_name(each.name) for each in declared()}, RENEW


def test_the_lock_file_names_no_index_or_path():
    lines = [line for line in LOCK.splitlines() if not line.startswith("#")]
    assert [line for line in lines if "/" in line or line.startswith("-")] == []


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "CACHE", tmp_path / "a cache")
    monkeypatch.setattr(tools, "BIN", tmp_path / "a cache/bin")


def test_a_fetch_that_fails_says_why_and_leaves_no_program(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tools.FetchError, match="needs micromamba"):
        tools.fetch("actionlint")
    (tmp_path / "apt-get").write_text("#!/bin/sh\necho 'E: no network' >&2; exit 100\n")
    (tmp_path / "apt-get").chmod(0o755)
    with pytest.raises(tools.FetchError, match="apt-get: E: no network"):
        tools.fetch("fish")
    assert (tools.find("fish"), tools.root_of("fish")) == (None, None)


def test_the_tests_end_by_naming_what_they_skipped(pytester, monkeypatch):
    monkeypatch.delenv("MATRIXKIT_TESTS_NO_SKIP", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"))
    pytester.makeconftest((REPOSITORY / "tests/conftest.py").read_text())
    pytester.makepyfile(
        "from support.needs import program\n"
        "def test_a(): program('no-such-tool')\n"
        "def test_b(): program('no-such-tool')\n"
    )
    assert pytester.runpytest_subprocess("-n1").outlines[-2:] == [
        "    2 skipped: no-such-tool is not installed, and the tests cannot fetch it",
        "      To add that, run: .ci/install",
    ]
    monkeypatch.setenv("MATRIXKIT_TESTS_NO_SKIP", "1")
    pytester.runpytest_subprocess().assert_outcomes(failed=2)


def test_quick_leaves_out_a_test_when_it_asks_for_a_server_or_starts_a_run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"))
    pytester.makeconftest((REPOSITORY / "tests/conftest.py").read_text())
    pytester.makepyfile(
        "import pytest\n"
        "def test_lists(checkout): checkout.matrixkit('list').exits(2)\n"
        "def test_has_a_server(image): assert False\n"
        "def test_runs(checkout): checkout.run().exits(0)\n"
        "@pytest.mark.smoke\n"
        "def test_smoke(checkout): checkout.run().exits(2)\n"
    )
    summary = pytester.runpytest_subprocess("-p", "support.quick", "--quick").outlines[-1]
    assert "2 passed, 1 left out that need a server, 1 left out that start a run in" in summary


def test_the_list_of_long_tests_names_tests_that_exist():
    lines = (REPOSITORY / "tests/long.txt").read_text().splitlines()
    for line in (each for each in lines if not each.startswith("#")):
        path, _, name = line.partition("[")[0].partition("::")
        assert f"def {name}(" in (REPOSITORY / path).read_text(), line

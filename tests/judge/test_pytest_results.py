"""Collecting the results of real pytest sessions."""

import re
from functools import cache

import pytest
from support import pytests

from matrixkit.judge.cases.pytest_sessions import KILLED

EVERY_KIND = {
    "test_kinds.py": """
        import os
        import pytest

        def helper(score):
            assert score > 0.8

        @pytest.fixture
        def no_setup():
            raise KeyError("weights")

        @pytest.fixture
        def no_teardown():
            yield
            raise OSError("busy")

        def test_passes(): pass
        def test_fails(): helper(0.71)
        def test_setup(no_setup): pass
        def test_teardown(no_teardown): pass
        def test_unknown_fixture(nothing): pass
        def test_skips(): pytest.skip("no GPU")

        @pytest.mark.xfail(reason="known")
        def test_xfails(): assert False

        @pytest.mark.xfail
        def test_xpasses(): pass

        @pytest.mark.xfail(strict=True, reason="fixed?")
        def test_strict(): pass

        @pytest.mark.flaky(reruns=2)
        def test_flaky(request):
            assert request.node.execution_count > 1

        @pytest.mark.flaky(reruns=1)
        def test_never(): assert False

        def test_subtests(subtests):
            for number in range(3):
                with subtests.test(number=number):
                    assert number != 1
    """,
    "test_skipped.py": "import pytest\npytest.importorskip('no_such_package')",
    "test_broken.py": "import no_such_package",
}
FAILS_ONCE = """
    import os

    def test_once():
        was_run = os.path.exists("mark")
        open("mark", "w").close()
        assert was_run

    def test_fine(): pass
"""


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    return cache(lambda release: pytests.install(release, tmp_path_factory.mktemp("pytest")))


@pytest.fixture
def job(tmp_path):
    return pytests.Job(tmp_path)


def steady(output):
    return re.sub(r"0x[0-9a-f]+|in \d+\.\d+s", "", output)


@pytest.mark.parametrize("release", pytests.RELEASES)
def test_every_kind_of_result_is_collected_and_pytest_does_the_same(release, packages, tmp_path):
    job = pytests.Job(tmp_path, packages(release)).write(EVERY_KIND)
    command = "pytest --continue-on-collection-errors --strict-markers --junitxml=junit.xml -rA"

    without = job.run(command, hooks=False)
    alone = job.run(command)
    spread = job.run(f"{command} -n 2")

    assert (alone.status, steady(alone.output)) == (without.status, steady(without.output))
    assert spread.status == without.status == 1
    for ran in (alone, spread):
        found = {name.rpartition(":")[2]: (c.status, c.message) for name, c in ran.cases.items()}
        assert "no_such_package" in found.pop("test_skipped.py")[1]
        assert found == {
            "test_broken.py": ("failed", "ModuleNotFoundError: No module named 'no_such_package'"),
            "test_passes": ("passed", ""),
            "test_fails": ("failed", "assert 0.71 > 0.8"),
            "test_setup": ("failed", "in set-up: KeyError: 'weights'"),
            "test_teardown": ("failed", "in teardown: OSError: busy"),
            "test_unknown_fixture": ("failed", "in set-up: fixture 'nothing' not found"),
            "test_skips": ("skipped", "no GPU"),
            "test_xfails": ("skipped", "expected to fail: known"),
            "test_xpasses": ("passed", ""),
            "test_strict": ("failed", "[XPASS(strict)] fixed?"),
            "test_flaky": ("passed", ""),
            "test_never": ("failed", "assert False"),
            "test_subtests": ("failed", "assert 1 != 1"),
        }
        tests = ran.collected.tests
        assert (tests.passed, tests.failed, tests.skipped) == (3, 8, 3)
        assert tests.flaky == ("test_kinds.py::test_flaky",)
        assert ran.cases["test_kinds.py::test_fails"].frame == "test_kinds.py:5 in helper"


def test_coverage_and_a_fake_file_system_do_not_meet_the_plugin(packages, tmp_path):
    source = """
        import os
        from unittest import mock
        import pytest

        @pytest.fixture(scope="module", autouse=True)
        def all_is_mocked(fs_module):
            with mock.patch("os.write") as write, mock.patch("json.dumps"), mock.patch("os.getpid"):
                yield
            assert not write.called

        def test_fails():
            import colorsys
            assert False

        def test_passes(): pass
    """
    job = pytests.Job(tmp_path, packages("newest")).write({"test_a.py": source})
    # As it would if they were in site-packages.
    job.write({".coveragerc": f"[run]\nomit = {packages('newest')}/*"})
    command = "pytest --cov -W error -p no:cacheprovider -p no:junitxml"

    without, ran = job.run(command, hooks=False), job.run(command)

    assert "TOTAL" in ran.output
    assert steady(ran.output) == steady(without.output)
    assert ran.statuses == {"test_a.py::test_fails": "failed", "test_a.py::test_passes": "passed"}


def test_a_pytest_that_a_test_starts_is_not_counted(job):
    outer = """
        import os, subprocess, sys
        import pytest

        INNER = [sys.executable, "-m", "pytest", "inner.py"]

        def test_subprocess():
            assert subprocess.call(INNER) == 1

        def test_own_environment():
            assert subprocess.call(INNER, env={"PYTHONPATH": os.environ["PYTHONPATH"]}) == 1

        def test_in_process():
            assert pytest.main(["inner.py"]) == 1

        def test_pytester(pytester):
            pytester.makepyfile("def test_inner(): assert False")
            pytester.runpytest().assert_outcomes(failed=1)
    """
    job.write({"test_outer.py": outer, "inner.py": "def test_inner(): assert False"})

    for options in ("", "-n 1"):
        ran = job.run(f"pytest -p pytester {options}")
        assert list(ran.statuses.values()) == ["passed"] * 4, ran.output


def test_the_last_result_counts(job):
    twice = "import pytest; pytest.main([]); pytest.main(['--lf'])"

    ran = job.write({"test_a.py": FAILS_ONCE}).run(
        f'export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; python -c "{twice}"'
    )

    assert (ran.collected.tests.passed, ran.collected.tests.failed) == (2, 0)
    assert ran.collected.tests.flaky == ("test_a.py::test_once",)


def test_neither_another_rank_nor_a_skip_hides_a_failure(job):
    source = """
        import os, pytest

        def test_rank():
            assert os.environ["RANK"] != "1"

        def test_then_skipped():
            assert os.environ.get("AGAIN") and pytest.skip()
    """

    ran = job.write({"test_a.py": source}).run(
        "RANK=1 pytest -k test_rank; export RANK=0; pytest; AGAIN=1 pytest"
    )

    assert [(each.name, each.rank) for each in ran.collected.tests.failures] == [
        ("test_a.py::test_rank", 1),
        ("test_a.py::test_then_skipped", 0),
    ]


def test_one_node_id_in_two_projects_is_two_tests(job):
    job.write({"a/test_x.py": "def test_x(): assert False", "b/test_x.py": "def test_x(): pass"})

    ran = job.run("(cd a; pytest); (cd b; pytest)")

    assert ran.statuses == {
        "test_x.py::test_x (in a)": "failed",
        "test_x.py::test_x (in b)": "passed",
    }


def test_a_module_that_is_collected_later_is_no_longer_a_failure(job):
    job.write({"test_a.py": "import late\ndef test_a(): pass"})

    ran = job.run("pytest || { touch late.py; pytest; }")

    assert ran.statuses == {"test_a.py::test_a": "passed"}


@pytest.mark.parametrize(
    ("options", "signal", "message", "last"),
    [
        ("", "SIGKILL", KILLED, None),
        ("", "SIGINT", "pytest was stopped: KeyboardInterrupt", None),
        ("-n 1", "SIGKILL", "worker 'gw0' crashed while running 'test_a.py::test_2'", "passed"),
    ],
)
def test_the_test_in_which_pytest_dies_is_a_failure(job, options, signal, message, last):
    source = f"""
        import signal
        def test_1(): pass
        def test_2():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.{signal})
        def test_3(): pass
    """

    ran = job.write({"test_a.py": source}).run(f"pytest {options}")

    assert ran.statuses["test_a.py::test_1"] == "passed"
    assert [(each.name, each.message) for each in ran.collected.tests.failures] == [
        ("test_a.py::test_2", message)
    ]
    assert ran.statuses.get("test_a.py::test_3") == last


def test_a_test_may_close_our_file_or_fork_and_run_on(job):
    source = """
        import os
        def test_closes(): os.closerange(100, 300)
        def test_forks():
            assert os.fork() and os.wait()
    """

    ran = job.write({"test_a.py": source}).run("pytest")

    assert list(ran.statuses.values()) == ["passed", "passed"]


def test_listing_tests_gives_no_results(job):
    ran = job.write(EVERY_KIND).run("pytest --collect-only; pytest --setup-plan")

    assert ran.collected.tests is None
    assert len(ran.collected.exit_statuses) == 2


@pytest.mark.parametrize("style", ["short", "native", "no"])
def test_message_and_frame_do_not_depend_on_the_style_of_tracebacks(job, style):
    job.write({"test_a.py": "def test_a():\n    raise ValueError('bad shape')"})

    (failure,) = job.run(f"pytest --tb={style}").collected.tests.failures

    assert failure.message == "ValueError: bad shape"
    assert failure.frame.startswith("test_a.py:2")


def test_secrets_are_masked_before_text_is_cut(job):
    source = """
        import pytest
        KEY = "sk-" + "0123456789" * 3

        @pytest.mark.parametrize("key", [KEY])
        def test_a(key):
            raise ValueError("x" * 270 + " ".join([key] * 2000) + "\\udc80")
    """

    ran = job.write({"test_a.py": source}).run("pytest", secrets=["sk-" + "0123456789" * 3])

    assert list(ran.cases) == ["test_a.py::test_a[***]"]
    assert "***" in ran.cases["test_a.py::test_a[***]"].message
    assert not re.search("sk-0|6789", repr(ran.cases) + repr(ran.collected.tests))

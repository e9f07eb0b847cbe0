"""The verdict when some of pytest's results did not come back."""

import subprocess
import sys

import pytest

from matrixkit.judge.cases.collector import Collected
from matrixkit.judge.cases.verdict import gap_warning, judge_summaries
from matrixkit.judge.outcome import PASSED
from matrixkit.model import testcases

SKIPPED, FAILED = "3 skipped in 0.10s\n", "1 failed, 2 passed in 0.10s\n"
GOOD = "3 passed in 0.10s\n"


@pytest.mark.parametrize(
    ("by_worker", "status"),
    [
        ([SKIPPED, FAILED], "failed"),
        ([FAILED, GOOD], "failed"),
        ([SKIPPED, GOOD], "passed"),
        ([FAILED + GOOD, ""], "passed"),
        ([SKIPPED, SKIPPED], "skipped"),
    ],
)
def test_every_workers_summary_counts(by_worker, status):
    assert judge_summaries(PASSED, by_worker, Collected(), must_run=False).status.value == status


def test_a_pytest_that_was_killed_beside_another_is_a_warning():
    collected = Collected(tests=testcases.Tests(passed=3), exit_statuses=(0, None))
    assert "one pytest was killed" in gap_warning(GOOD, collected)


def test_what_explains_a_failure_is_not_loaded_before_one():
    script = "import sys, matrixkit.run.cell_judge; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    slow = {"matrixkit.judge.logs.phrases", "matrixkit.judge.logs.rules", "matrixkit.model.syntax"}
    assert "matrixkit.judge.cases.verdict" in imported
    assert not slow & set(imported)

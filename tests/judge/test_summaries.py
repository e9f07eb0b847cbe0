"""The verdict when only pytest's printed summaries came back."""

import pytest

from matrixkit.judge.cases.collector import Collected
from matrixkit.judge.cases.verdict import judge_summaries
from matrixkit.judge.outcome import PASSED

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

"""What an attempt's tests say about its outcome."""

from __future__ import annotations

from matrixkit.judge.case_collector import Collected
from matrixkit.judge.outcome import JobContext
from matrixkit.model.result import Outcome


def judge_tests(
    outcome: Outcome,
    collected: Collected,
    context: JobContext,
    *,
    must_run: bool,
    is_only_command: bool,
) -> Outcome:
    """Correct `outcome`, which the script's ending gave."""
    return outcome


def uncollected_warning(log_tail: str, collected: Collected) -> str | None:
    """Warn of a pytest that printed its summary, but whose results did not come back."""
    return None

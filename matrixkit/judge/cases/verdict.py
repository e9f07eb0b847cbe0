"""What an attempt's tests say about its outcome."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.judge.cases.collector import Collected
from matrixkit.judge.cases.endings import (
    INTERNAL_ERROR,
    INTERRUPTED,
    NO_TESTS,
    SUMMARY,
    USAGE_ERROR,
    followed_by,
    part_of,
)
from matrixkit.judge.context import JobContext
from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import some, without_colour

_COUNTS_FAILURES = re.compile(r"\b[1-9]\d* (?:failed|error)")
_COUNTS_RUNS = re.compile(r"\b[1-9]\d* (?:x?failed|x?passed|error)")
_UNCOLLECTED_FIX = "keep the cell's PYTHONPATH and user for it, or set junit"
_JUNIT_FIX = "have the runner write the whole file, or narrow junit to the files that hold results"


def judge_tests(
    outcome: Outcome,
    collected: Collected,
    context: JobContext,
    *,
    must_run: bool,
    is_only_command: bool,
) -> Outcome:
    """Correct `outcome`, which the script's ending gave.

    `must_run` makes it a failure that every test was skipped. `is_only_command` says that an exit
    status of pytest's kept nothing else from running.
    """
    if not (outcome.status.is_pass or outcome.status.is_red):
        return outcome
    if collected.failures:
        from matrixkit.judge.cases.failed_tests import with_failures

        outcome = with_failures(outcome, collected, context)
    elif outcome.status is Status.FAILED and _found_no_tests(outcome, collected):
        return _without_tests(outcome, collected, must_run, is_only_command)
    if not outcome.status.is_pass:
        # Its counts may be too low.
        gap = collected.fault.problem if collected.fault else next(iter(collected.problems), None)
        return followed_by(outcome, gap) if gap else outcome
    if collected.fault:
        return Outcome.of_error(collected.fault)
    if problem := _junit_problem(collected):
        return replace(outcome, status=Status.FAILED, cause="junit", reason=problem, fix=_JUNIT_FIX)
    if collected.tests and not collected.has_run:
        return _all_skipped(outcome, collected, must_run)
    if not collected.tests and None in collected.exit_statuses:
        reason = "pytest was killed before it ran a test"
        return replace(outcome, status=Status.FAILED, cause="no-tests", reason=reason)
    if not collected.tests and _could_not_start(collected):
        reason = "pytest ended in an error before it ran a test, though the script exited 0"
        fix = "check its paths, options and conftest.py; the log has its message"
        return replace(outcome, status=Status.FAILED, cause="no-tests", reason=reason, fix=fix)
    return outcome


def judge_summaries(
    outcome: Outcome, log_tails: Sequence[str], collected: Collected, *, must_run: bool
) -> Outcome:
    """Go by the summaries that each worker printed, if none of pytest's results came back."""
    by_worker = list(filter(None, map(_summaries, log_tails)))
    summaries = [summary for own in by_worker for summary in own]
    if not outcome.status.is_pass or collected.tests or collected.exit_statuses or not summaries:
        return outcome
    for *_, last in by_worker:
        if _COUNTS_FAILURES.search(last):
            reason = f"pytest ended with: {last}"
            return replace(outcome, status=Status.FAILED, cause="test", reason=reason)
    if any(map(_COUNTS_RUNS.search, summaries)):
        return outcome
    status = Status.FAILED if must_run else Status.SKIPPED
    reason = f"pytest ended with: {summaries[-1]}"
    return replace(outcome, status=status, cause="no-tests", reason=reason)


def gap_warning(log_tail: str, collected: Collected) -> str | None:
    """Warn of a pytest whose results did not come back, or that had none."""
    summaries = _summaries(log_tail)
    if summaries and not (collected.exit_statuses or collected.tests):
        return f"pytest ran, but its results were not collected; {_UNCOLLECTED_FIX}"
    if collected.failures:
        return None
    if summaries and _COUNTS_FAILURES.search(summaries[-1]):
        problem = f"a pytest whose results were not collected ended with: {summaries[-1]}"
        return f"{problem}; {_UNCOLLECTED_FIX}"
    if collected.tests and _could_not_start(collected):
        return "one pytest ended in an error of its own, so its tests may not have run"
    if collected.tests and None in collected.exit_statuses:
        return "one pytest was killed, so its tests may not have run"
    return None


def _summaries(log_tail: str) -> list[str]:
    return [found.lstrip("= ") for found in SUMMARY.findall(without_colour(log_tail))]


def _could_not_start(collected: Collected) -> bool:
    return not {INTERRUPTED, INTERNAL_ERROR, USAGE_ERROR}.isdisjoint(collected.exit_statuses)


def _junit_problem(collected: Collected) -> str | None:
    if collected.problems:
        more = " (and other files cannot be read either)" if len(collected.problems) > 1 else ""
        return collected.problems[0] + more
    if collected.junit_files and not collected.tests:
        return f"there is no test in the JUnit file {some(collected.junit_files, 3)}"
    return None


def _found_no_tests(outcome: Outcome, collected: Collected) -> bool:
    return outcome.exit_code == NO_TESTS and NO_TESTS in collected.exit_statuses


def _without_tests(
    outcome: Outcome, collected: Collected, must_run: bool, is_only_command: bool
) -> Outcome:
    """pytest also exits with 5 when it skips whole modules, as for `importorskip`."""
    bare = Outcome(status=Status.FAILED, cause="no-tests", exit_code=outcome.exit_code)
    if collected.tests and not collected.has_run and is_only_command and not collected.problems:
        return _all_skipped(bare, collected, must_run)
    reason = "pytest found no test to run"
    if collected.tests and not collected.has_run:
        reason += f"; {_skips(collected)}"
    return replace(
        bare,
        reason=part_of(outcome) + reason,
        fix="check its paths, -k and -m, and what the modules need",
        command=outcome.command,
        excerpt=outcome.excerpt,
        worker=outcome.worker,
    )


def _all_skipped(outcome: Outcome, collected: Collected, must_run: bool) -> Outcome:
    skipped = replace(outcome, status=Status.SKIPPED, cause="no-tests", reason=_skips(collected))
    if not must_run:
        return skipped
    fix = "it leased devices, so check that its tests can use them"
    return replace(skipped, status=Status.FAILED, fix=fix)


def _skips(collected: Collected) -> str:
    assert collected.tests
    count, why = collected.tests.skipped, collected.tests.skip_reason
    what = "its only test was skipped" if count == 1 else f"all {count} tests were skipped"
    return f"{what}: {why}" if why else what

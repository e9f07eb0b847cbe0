"""The outcome of an attempt in which tests failed, from them and from its log."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.judge.cases.collector import Collected
from matrixkit.judge.cases.endings import (
    INTERRUPTED,
    SUMMARY,
    TESTS_FAILED,
    followed_by,
    part_of,
)
from matrixkit.judge.cases.runs import CaseRun
from matrixkit.judge.context import JobContext
from matrixkit.judge.faults import with_rule
from matrixkit.judge.logs import phrases, rules
from matrixkit.judge.logs.evidence import LED_TO, with_place
from matrixkit.model.causes import STOPPING_CAUSES
from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import counted, one_line, some

_EXCERPT_LINES = 15


def with_failures(outcome: Outcome, collected: Collected, context: JobContext) -> Outcome:
    if outcome.status is Status.TIMEOUT or outcome.cause in STOPPING_CAUSES:
        # It was stopped, in whichever test it was.
        return _with_timeout(outcome, collected)
    # Workers' clocks differ, and the log has shown which one brought down the rest.
    failures = sorted(collected.failures, key=lambda run: run.worker != outcome.worker)
    at_fault = _first_fault_of_code(failures, outcome, context)
    if outcome.cause == "service" or (outcome.status is Status.ERROR and at_fault is None):
        return followed_by(outcome, _failed_names(collected))
    first = at_fault or failures[0]
    own = _of_test(first, outcome, context)
    own = replace(own, reason=_reason(collected, first, own.reason or ""))
    if outcome.status.is_pass:
        return own
    if outcome.status is Status.ERROR:
        return followed_by(own, f"the machine failed too: {outcome.detail or outcome.reason}")
    if first.status == "killed" or _tells_of(outcome, first) or _is_raised_in(outcome, first):
        return _with_evidence_of_log(outcome, own, first, collected)
    in_place_of_log = replace(
        own, reason=f"{part_of(outcome)}{own.reason}", command=outcome.command
    )
    if any(_tells_of(outcome, run) for run in collected.failures):
        return replace(in_place_of_log, status=Status.FAILED, transient=False, sick=False)
    if _only_says_that_tests_failed(outcome, collected):
        return in_place_of_log
    # Something else failed as well, such as another step.
    return followed_by(outcome, own.reason or "")


def _with_evidence_of_log(
    outcome: Outcome, own: Outcome, first: CaseRun, collected: Collected
) -> Outcome:
    """The log knows more of that test: how it died, what its child printed, the user's rules."""
    part = part_of(outcome)
    from_log = (outcome.reason or "").removeprefix(part)
    if first.status == "killed":
        is_telling = outcome.cause != "test" or outcome.frame or outcome.exit_code != TESTS_FAILED
        error = f"{first.message}; {from_log}" if is_telling else _error(first)
    elif LED_TO in from_log or not _is_same_error(outcome, first):
        error = from_log
    else:
        # The log may hold the ranks' output mixed, and has no rank for pytest's reports.
        outcome = replace(
            outcome, detail=own.detail, rank=own.rank, frame=own.frame or outcome.frame
        )
        error = _error(first)
    return replace(
        outcome,
        reason=part + _reason(collected, first, error),
        detail=outcome.detail or own.detail,
        rank=own.rank if outcome.rank is None else outcome.rank,
        frame=outcome.frame or own.frame,
        excerpt=outcome.excerpt or own.excerpt,
    )


def _only_says_that_tests_failed(outcome: Outcome, collected: Collected) -> bool:
    """Whether the log has nothing but pytest's exit status or summary, as with --tb=no."""
    if outcome.cause != "test" or outcome.frame:
        return False
    reason = (outcome.reason or "").removeprefix(part_of(outcome))
    if any(run.name in reason for run in collected.failures) or SUMMARY.search(reason):
        return True
    is_of_pytest = "pytest" in outcome.command.text if outcome.command else outcome.detail is None
    return is_of_pytest and outcome.exit_code in (TESTS_FAILED, INTERRUPTED)


def _with_timeout(outcome: Outcome, collected: Collected) -> Outcome:
    running = [run.name for run in collected.failures if run.status == "killed"]
    earlier = [run for run in collected.failures if run.status != "killed"]
    if running:
        outcome = followed_by(outcome, f"pytest was in {some(running, 3)}")
    if earlier and not _tells_of(outcome, earlier[0]):
        outcome = followed_by(outcome, f"{earlier[0].name} had failed: {_error(earlier[0])}")
    return outcome


def _first_fault_of_code(
    failures: Sequence[CaseRun], outcome: Outcome, context: JobContext
) -> CaseRun | None:
    """Find the first test that did not fail only because of the machine."""
    log_blames_machine = outcome.status is Status.ERROR
    # A fault that no test raised, such as a service's, may have come before any of them.
    has_fault = log_blames_machine and not any(_tells_of(outcome, run) for run in failures)
    for run in failures:
        is_in_log = log_blames_machine and _tells_of(outcome, run)
        if is_in_log or _of_test(run, outcome, context).status is Status.ERROR:
            has_fault = True
        elif not (has_fault and _is_consequence(run)):
            return run
    return None


def _is_consequence(run: CaseRun) -> bool:
    if run.status == "killed":
        return True
    return not phrases.BUG.match(run.error) and phrases.is_consequence(run.error)


def _of_test(run: CaseRun, outcome: Outcome, context: JobContext) -> Outcome:
    """The outcome that this test alone would give."""
    failed = Outcome(
        status=Status.FAILED,
        cause="test",
        reason=_error(run),
        detail=run.message,
        exit_code=outcome.exit_code,
        rank=run.rank,
        frame=run.frame,
        worker=run.worker if context.settings.workers > 1 else None,
        excerpt=tuple(line[:300] for line in run.details.splitlines()[-_EXCERPT_LINES:]),
    )
    rule = rules.rule_for(run.error, run.details)
    return with_rule(failed, rule, context) if rule else failed


def _tells_of(outcome: Outcome, run: CaseRun) -> bool:
    """Whether the error that the log gave is this test's, or led to it."""
    if _is_same_error(outcome, run):
        return True
    return bool(outcome.detail and one_line(outcome.detail)[:120] in one_line(run.error, 4000))


def _is_raised_in(outcome: Outcome, run: CaseRun) -> bool:
    """Whether the test only noticed a crash or a child's error, which the log places in it."""
    if not outcome.frame or not _is_consequence(run):
        return False
    place, _, function = outcome.frame.partition(" in ")
    is_same_line = place == (run.frame or "").partition(" in ")[0]
    return is_same_line or run.name.partition("[")[0].endswith(f"::{function}")


def _is_same_error(outcome: Outcome, run: CaseRun) -> bool:
    first_line = one_line(run.error.partition("\n")[0])[:100]
    return bool(first_line) and first_line in (outcome.reason or "")


def _error(run: CaseRun) -> str:
    return with_place(run.message, run.rank, run.frame)


def _reason(collected: Collected, first: CaseRun, error: str) -> str:
    assert collected.tests
    count = collected.tests.failed
    if count == 1:
        return f"{first.name} failed: {error}"
    others = [run.name for run in collected.failures[:3] if run is not first][:2]
    return f"{count} tests failed; {first.name}: {error}; also {_listed(others, count - 1)}"


def _failed_names(collected: Collected) -> str:
    assert collected.tests
    count = collected.tests.failed
    names = [run.name for run in collected.failures[:2]]
    return f"{counted(count, 'test')} failed: {_listed(names, count)}"


def _listed(names: list[str], count: int) -> str:
    more = f" and {count - len(names)} more" if count > len(names) else ""
    return ", ".join(names) + more

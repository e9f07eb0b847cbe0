"""What an attempt's tests say about its outcome."""

from __future__ import annotations

import re

from msgspec.structs import replace

from matrixkit.judge import rules
from matrixkit.judge.case_collector import Collected
from matrixkit.judge.case_runs import CaseRun
from matrixkit.judge.faults import JobContext, with_rule
from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import counted, one_line, some, without_colour

# pytest's exit statuses.
_TESTS_FAILED, _INTERRUPTED, _NO_TESTS = 1, 2, 5
_EXCERPT_LINES = 15
_PART = re.compile(r"(?:step|service) [^:]+: ")
_SUMMARY = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*\d+ (?:passed|failed|skipped)(?:, \d+ [\w ]{1,30}){0,9} in \d+\.\d\ds",
    re.MULTILINE,
)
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
        outcome = _with_failures(outcome, collected, context)
    elif outcome.status is Status.FAILED and _found_no_tests(outcome, collected):
        return _without_tests(outcome, collected, must_run, is_only_command)
    if not outcome.status.is_pass:
        return outcome
    if collected.fault:
        return Outcome.of_error(collected.fault)
    if problem := _junit_problem(collected):
        return replace(outcome, status=Status.FAILED, cause="junit", reason=problem, fix=_JUNIT_FIX)
    if collected.tests and not collected.has_run:
        return _all_skipped(outcome, collected, must_run)
    return outcome


def uncollected_warning(log_tail: str, collected: Collected) -> str | None:
    """Warn of a pytest that printed its summary, but whose results did not come back."""
    if collected.exit_statuses or collected.tests or not _SUMMARY.search(without_colour(log_tail)):
        return None
    return (
        "pytest ran, but its results were not collected, so only the exit status counts; "
        "keep the cell's PYTHONPATH for it, or set junit"
    )


def _junit_problem(collected: Collected) -> str | None:
    if collected.problems:
        more = " (and other files cannot be read either)" if len(collected.problems) > 1 else ""
        return collected.problems[0] + more
    if collected.junit_files and not collected.tests:
        return f"there is no test in the JUnit file {some(collected.junit_files, 3)}"
    return None


def _found_no_tests(outcome: Outcome, collected: Collected) -> bool:
    return outcome.exit_code == _NO_TESTS and _NO_TESTS in collected.exit_statuses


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
        reason=_part_of(outcome) + reason,
        fix="check its paths, -k and -m, and what the modules need",
        command=outcome.command,
        excerpt=outcome.excerpt,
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


def _with_failures(outcome: Outcome, collected: Collected, context: JobContext) -> Outcome:
    failures = collected.failures
    if outcome.status is Status.TIMEOUT:
        return _with_timeout(outcome, collected)
    at_fault = next((run for run in failures if not _is_excused(run, outcome, context)), None)
    if at_fault is None and outcome.status is Status.ERROR:
        return replace(outcome, reason=f"{outcome.reason}; {_failed_names(collected)}")
    first = at_fault or failures[0]
    own = _of_test(first, outcome, context)
    own = replace(own, reason=_reason(collected, first, own.reason or ""))
    if outcome.status.is_pass:
        return own
    if outcome.status is Status.ERROR:
        return replace(own, reason=f"{own.reason}; besides, {outcome.reason}")
    return _with_red_script(outcome, own, first, collected)


def _with_red_script(
    outcome: Outcome, own: Outcome, first: CaseRun, collected: Collected
) -> Outcome:
    """Join what the log says with what the tests say. Both are of the code."""
    part = _part_of(outcome)
    from_log = (outcome.reason or "").removeprefix(part)
    if outcome.cause == "service":
        return replace(outcome, reason=f"{outcome.reason}; {_failed_names(collected)}")
    if first.status == "killed" or _tells_of(outcome, first):
        # The log knows more: how a process died, what a child printed, and the user's rules.
        has_rank = first.rank is None or f"rank {first.rank}" in from_log
        if first.status != "killed" and not has_rank:
            return replace(own, reason=f"{part}{own.reason}", command=outcome.command)
        error = f"{own.detail}: {from_log}" if first.status == "killed" else from_log
        if first.status != "killed" and outcome.cause == "test" and not outcome.frame:
            error = _error(first)
        return replace(
            outcome,
            reason=part + _reason(collected, first, error),
            detail=outcome.detail or own.detail,
            rank=own.rank if outcome.rank is None else outcome.rank,
            frame=outcome.frame or own.frame,
            excerpt=outcome.excerpt or own.excerpt,
        )
    is_of_tests = any(_tells_of(outcome, run) for run in collected.failures)
    says_nothing = outcome.detail is None and outcome.cause == "test"
    if is_of_tests or (says_nothing and outcome.exit_code in (_TESTS_FAILED, _INTERRUPTED)):
        status = Status.FAILED
        return replace(own, status=status, reason=f"{part}{own.reason}", command=outcome.command)
    return replace(outcome, reason=f"{outcome.reason}; {own.reason}")


def _with_timeout(outcome: Outcome, collected: Collected) -> Outcome:
    running = [run.name for run in collected.failures if run.status == "killed"]
    earlier = [run for run in collected.failures if run.status != "killed"]
    parts = [outcome.reason]
    if running:
        parts.append(f"pytest was in {some(running, 3)}")
    if earlier:
        parts.append(f"before that, {earlier[0].name} failed: {earlier[0].message}")
    reason = "; ".join(filter(None, parts))
    return replace(outcome, reason=reason, detail=outcome.detail or outcome.reason)


def _is_excused(run: CaseRun, outcome: Outcome, context: JobContext) -> bool:
    """Whether the test failed only because of the machine."""
    if outcome.status is Status.ERROR and (run.status == "killed" or _tells_of(outcome, run)):
        return True
    return _of_test(run, outcome, context).status is Status.ERROR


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
        excerpt=tuple(line[:300] for line in run.details.splitlines()[-_EXCERPT_LINES:]),
    )
    rule = rules.rule_for(run.error)
    return with_rule(failed, rule, context) if rule else failed


def _tells_of(outcome: Outcome, run: CaseRun) -> bool:
    """Whether the error that the log gave is this test's."""
    first_line = one_line(run.error.partition("\n")[0])[:120]
    if first_line and first_line in (outcome.reason or ""):
        return True
    return bool(outcome.detail and one_line(outcome.detail)[:120] in one_line(run.error, 4000))


def _part_of(outcome: Outcome) -> str:
    """The words with which a reason names its step or service."""
    found = _PART.match(outcome.reason or "")
    return found[0] if found else ""


def _error(run: CaseRun) -> str:
    rank = None if run.rank is None else f"rank {run.rank}"
    place = ", ".join(filter(None, [rank, run.frame]))
    return f"{run.message} ({place})" if place else run.message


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

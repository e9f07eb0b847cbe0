"""What an attempt's tests say about its outcome."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.judge.cases.collector import Collected
from matrixkit.judge.cases.runs import CaseRun
from matrixkit.judge.context import JobContext
from matrixkit.judge.faults import with_rule
from matrixkit.judge.logs import phrases, rules
from matrixkit.judge.logs.evidence import LED_TO, with_place
from matrixkit.model.causes import STOPPING_CAUSES
from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import counted, one_line, some, without_colour

# pytest's exit statuses.
_TESTS_FAILED, _INTERRUPTED, _INTERNAL_ERROR, _USAGE_ERROR, _NO_TESTS = 1, 2, 3, 4, 5
_EXCERPT_LINES = 15
_PART = re.compile(r"(?:step|service) [^:]+: ")
_SUMMARY = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*\d+ (?:passed|failed|skipped|errors?)(?:, \d+ [\w ]{1,30}){0,9}"
    r" in \d+\.\d\ds",
    re.MULTILINE,
)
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
        outcome = _with_failures(outcome, collected, context)
    elif outcome.status is Status.FAILED and _found_no_tests(outcome, collected):
        return _without_tests(outcome, collected, must_run, is_only_command)
    if not outcome.status.is_pass:
        # Its counts may be too low.
        gap = collected.fault.problem if collected.fault else next(iter(collected.problems), None)
        return _followed_by(outcome, gap) if gap else outcome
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
    return [found.lstrip("= ") for found in _SUMMARY.findall(without_colour(log_tail))]


def _could_not_start(collected: Collected) -> bool:
    return not {_INTERRUPTED, _INTERNAL_ERROR, _USAGE_ERROR}.isdisjoint(collected.exit_statuses)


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


def _with_failures(outcome: Outcome, collected: Collected, context: JobContext) -> Outcome:
    if outcome.status is Status.TIMEOUT or outcome.cause in STOPPING_CAUSES:
        # It was stopped, in whichever test it was.
        return _with_timeout(outcome, collected)
    # Workers' clocks differ, and the log has shown which one brought down the rest.
    failures = sorted(collected.failures, key=lambda run: run.worker != outcome.worker)
    at_fault = _first_fault_of_code(failures, outcome, context)
    if outcome.cause == "service" or (outcome.status is Status.ERROR and at_fault is None):
        return _followed_by(outcome, _failed_names(collected))
    first = at_fault or failures[0]
    own = _of_test(first, outcome, context)
    own = replace(own, reason=_reason(collected, first, own.reason or ""))
    if outcome.status.is_pass:
        return own
    if outcome.status is Status.ERROR:
        return _followed_by(own, f"the machine failed too: {outcome.detail or outcome.reason}")
    if first.status == "killed" or _tells_of(outcome, first) or _is_raised_in(outcome, first):
        return _with_evidence_of_log(outcome, own, first, collected)
    in_place_of_log = replace(
        own, reason=f"{_part_of(outcome)}{own.reason}", command=outcome.command
    )
    if any(_tells_of(outcome, run) for run in collected.failures):
        return replace(in_place_of_log, status=Status.FAILED, transient=False, sick=False)
    if _only_says_that_tests_failed(outcome, collected):
        return in_place_of_log
    # Something else failed as well, such as another step.
    return _followed_by(outcome, own.reason or "")


def _with_evidence_of_log(
    outcome: Outcome, own: Outcome, first: CaseRun, collected: Collected
) -> Outcome:
    """The log knows more of that test: how it died, what its child printed, the user's rules."""
    part = _part_of(outcome)
    from_log = (outcome.reason or "").removeprefix(part)
    if first.status == "killed":
        is_telling = outcome.cause != "test" or outcome.frame or outcome.exit_code != _TESTS_FAILED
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
    reason = (outcome.reason or "").removeprefix(_part_of(outcome))
    if any(run.name in reason for run in collected.failures) or _SUMMARY.search(reason):
        return True
    is_of_pytest = "pytest" in outcome.command.text if outcome.command else outcome.detail is None
    return is_of_pytest and outcome.exit_code in (_TESTS_FAILED, _INTERRUPTED)


def _followed_by(outcome: Outcome, more: str) -> Outcome:
    detail = outcome.detail or outcome.reason
    return replace(outcome, reason=f"{outcome.reason}; {more}", detail=detail)


def _with_timeout(outcome: Outcome, collected: Collected) -> Outcome:
    running = [run.name for run in collected.failures if run.status == "killed"]
    earlier = [run for run in collected.failures if run.status != "killed"]
    if running:
        outcome = _followed_by(outcome, f"pytest was in {some(running, 3)}")
    if earlier and not _tells_of(outcome, earlier[0]):
        outcome = _followed_by(outcome, f"{earlier[0].name} had failed: {_error(earlier[0])}")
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


def _part_of(outcome: Outcome) -> str:
    """The words with which a reason names its step or service."""
    found = _PART.match(outcome.reason or "")
    return found[0] if found else ""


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

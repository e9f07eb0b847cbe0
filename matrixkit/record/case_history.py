"""What a cell's earlier attempts and runs say of each of its tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from matrixkit.model.result import PAST_RUNS, Past, Result
from matrixkit.model.testcases import MOST_NAMED, Failure, PastTests, Tests, name_key
from matrixkit.record.cases import read_cases

# Gives the place of a file that a result names.
FileFinder = Callable[[str | None], Path | None]


def with_flaky_tests(result: Result, find: FileFinder) -> Result:
    """Add the tests that failed in one attempt, and passed in the one that decided."""
    tests = result.tests
    failed = {
        failure.name
        for attempt in result.attempts
        if attempt.tests and attempt.tests is not tests and attempt.outcome.status.is_failure
        for failure in attempt.tests.failures
    }
    if tests is None or not failed:
        return result
    again = (name for name in _passed(find(tests.file)) if name in failed)
    flaky = tuple(dict.fromkeys([*tests.flaky, *again]))[:MOST_NAMED]
    return _with_tests(result, replace(tests, flaky=flaky))


def with_test_trends(result: Result, find: FileFinder) -> Result:
    """Compare the result's tests with those of `result.past`."""
    tests = result.tests
    if tests is None:
        return result
    runs = [_Run.of(past) for past in result.past[-PAST_RUNS:]]
    tests = replace(tests, failures=tuple(_with_trend(each, runs) for each in tests.failures))
    # A history that CI hands on has no such file, and keeps what was worked out before.
    path = find(tests.file)
    if path and path.is_file():
        watched = {key for run in runs for key in run.failed}
        keys = (name_key(name) for name in _passed(path)) if watched else ()
        recovered = [key for key in keys if key in watched]
        tests = replace(tests, recovered=" ".join(recovered[:MOST_NAMED]))
    return _with_tests(result, tests)


class _Run(Struct, frozen=True):
    """An earlier run of the cell. One that ended early says nothing of the tests it left out."""

    is_pass: bool
    # Whether a test that it does not list is known not to have failed.
    lists_all_failures: bool
    failed: frozenset[str]
    recovered: frozenset[str]
    flaky: frozenset[str]
    is_edited: bool

    @classmethod
    def of(cls, past: Past) -> _Run:
        tests = past.tests or PastTests(has_more_failures=True)
        keys = (frozenset(each.split()) for each in (tests.failed, tests.recovered, tests.flaky))
        failed, recovered, flaky = keys
        is_pass, is_edited = past.status.is_pass, bool(past.stamp and past.stamp.edited)
        lists_all = is_pass or not tests.has_more_failures
        return cls(is_pass, lists_all, failed, recovered, flaky, is_edited)

    def results(self, key: str) -> list[str]:
        if key in self.failed:
            return ["failed"]
        if key in self.flaky:
            return ["failed", "passed"]
        return ["passed"] if self.is_pass or key in self.recovered else []


def _with_trend(failure: Failure, runs: Sequence[_Run]) -> Failure:
    key = name_key(failure.name)
    results = [each for run in runs for each in run.results(key)]
    # While someone edits the code, a test that turns red and green follows the edits.
    unedited = [each for run in runs if not run.is_edited for each in run.results(key)]
    is_flaky = "failed" in unedited and "passed" in unedited[unedited.index("failed") :]
    is_flaky = is_flaky or any(key in run.flaky for run in runs)
    if results:
        is_still = results[-1] == "failed"
        return replace(failure, trend="still" if is_still else "new", is_flaky=is_flaky)
    is_known = any(run.lists_all_failures for run in runs)
    return replace(failure, trend="new" if is_known else None, is_flaky=False)


def _passed(path: Path | None) -> Iterator[str]:
    return (case.name for case in read_cases(path) if case.status == "passed")


def _with_tests(result: Result, tests: Tests) -> Result:
    deciding = result.deciding_attempt
    attempts = (replace(a, tests=tests) if a is deciding else a for a in result.attempts)
    return replace(result, attempts=tuple(attempts))

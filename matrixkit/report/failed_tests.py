"""A run's failed tests, grouped by their error, and the words that reports use for them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from matrixkit.model.cell import Cell
from matrixkit.model.result import Result, Status
from matrixkit.model.testcases import MOST_NAMED, Case, Failure, Tests
from matrixkit.model.text import counted, one_line
from matrixkit.record.cases import read_cases
from matrixkit.record.record import Record
from matrixkit.report import wording
from matrixkit.report.signature import signature

_TRENDS = {"new": "new", "still": "still failing"}
# A cell's reason may hold only the start of a long message.
_RECOGNISED_LENGTH = 60
# Those of a runner that lived to report its tests. make ends with 2.
_ORDINARY_EXITS = (0, 1, 2)
_COUNT_OF_FAILURES = re.compile(r"\d+ tests failed$")


class Hit(Struct, frozen=True):
    """One test that failed in one cell."""

    cell: Cell
    result: Result
    failure: Failure


class SharedError(Struct, frozen=True, dict=True):
    """The failures whose messages differ only in numbers, addresses or parameters."""

    # New ones first.
    hits: Sequence[Hit]

    @property
    def first(self) -> Hit:
        return self.hits[0]

    @property
    def message(self) -> str:
        return self.first.failure.message or "(no message)"

    @property
    def other_wording(self) -> str | None:
        """A message that differs from the first in a parameter, and not only in numbers."""
        first = signature(self.first.failure.message)
        messages = _distinct(hit.failure.message for hit in self.hits)
        return next((each for each in messages if signature(each) != first), None)

    @cached_property
    def cell_ids(self) -> list[str]:
        return _distinct(hit.cell.id for hit in self.hits)

    @property
    def owners(self) -> list[str]:
        return _distinct(owner for hit in self.hits for owner in hit.cell.settings.owners)

    @cached_property
    def by_name(self) -> dict[str, list[Hit]]:
        """Each test's hits. New tests come first, then one case of each function, then the rest."""
        found: dict[str, list[Hit]] = defaultdict(list)
        for hit in self.hits:
            found[hit.failure.name].append(hit)
        seen: Counter[str] = Counter()
        order = {}
        for name, hits in found.items():
            function = name.partition("[")[0]
            order[name] = (hits[0].failure.trend != "new", seen[function])
            seen[function] += 1
        return {name: found[name] for name in sorted(found, key=order.__getitem__)}

    @property
    def is_new(self) -> bool:
        return self.first.failure.trend == "new"

    @property
    def is_excused(self) -> bool:
        return all(hit.result.is_excused for hit in self.hits)

    @property
    def size(self) -> str:
        return f"{counted(len(self.hits), 'failure')} in {counted(len(self.cell_ids), 'cell')}"

    @property
    def tags(self) -> list[str]:
        found = tags([hit.failure for hit in self.hits])
        return [*found, "in quarantine"] if self.is_excused else found

    @property
    def place(self) -> str:
        """The commonest frame, and the ranks."""
        frames = Counter(hit.failure.frame for hit in self.hits if hit.failure.frame)
        frame = frames.most_common(1)[0][0] if frames else ""
        if len(frames) > 1:
            frame += f" and {counted(len(frames) - 1, 'other place')}"
        ranks = wording.ranks(hit.failure.rank for hit in self.hits)
        return ", ".join(filter(None, (frame, ranks)))


def shared_errors(rows: Iterable[tuple[Cell, Result]]) -> list[SharedError]:
    """Return the errors that count before the quarantined, then the new, then the widest."""
    by_message: dict[str, list[Hit]] = defaultdict(list)
    for cell, result in rows:
        for failure in failures_of(result):
            by_message[signature(failure.message)].append(Hit(cell, result, failure))
    groups: dict[str, list[Hit]] = defaultdict(list)
    for key, hits in by_message.items():
        # A word is a parameter only if it is one in every test that has this message.
        general = {signature(hit.failure.message, _parameters(hit)) for hit in hits}
        groups[general.pop() if len(general) == 1 else key] += hits
    errors = [SharedError(sorted(hits, key=_new_first)) for hits in groups.values()]
    return sorted(errors, key=lambda error: (error.is_excused, not error.is_new, -len(error.hits)))


def failures_of(result: Result) -> Sequence[Failure]:
    return result.tests.failures if result.tests else ()


def cases(record: Record, result: Result) -> Iterator[Case]:
    """Yield each of a cell's tests. If their file is lost or cut short, no named failure is."""
    if result.tests is None:
        return
    unseen = {failure.name: failure for failure in result.tests.failures}
    for case in read_cases(record.file(result.tests.file)):
        unseen.pop(case.name, None)
        yield case
    for each in unseen.values():
        yield Case(
            name=each.name, status="failed", message=each.message, rank=each.rank, frame=each.frame
        )


def is_explained_by_tests(result: Result) -> bool:
    """Whether the cell's reason is one of its failed tests, and so adds nothing to them."""
    outcome = result.outcome
    if outcome.status is not Status.FAILED or not outcome.detail:
        return False
    has_crashed = (outcome.exit_code or 0) not in _ORDINARY_EXITS
    if has_crashed or further_faults(result):
        return False
    messages = {failure.message for failure in failures_of(result) if failure.message}
    return any(_quotes(outcome.detail, each) or _quotes(each, outcome.detail) for each in messages)


def further_faults(result: Result) -> list[str]:
    """Return the phrases of a reason that are about neither its error nor its failed tests."""
    reason = result.outcome.reason or ""
    # The error may have semicolons of its own.
    phrases = reason.replace(result.outcome.detail or reason, "\0").split("; ")
    names = [failure.name for failure in failures_of(result)]
    return [
        phrase
        for phrase in phrases
        if phrase and "\0" not in phrase and not _COUNT_OF_FAILURES.search(phrase)
        if not any(_quotes(phrase, name) for name in names)
    ]


def _quotes(whole: str, text: str) -> bool:
    start = text[:_RECOGNISED_LENGTH]
    if start not in whole:
        return False
    # A short message could be part of any word.
    return start != text or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", whole))


def headline(errors: Sequence[SharedError]) -> str:
    """Such as `300 failed tests in 12 cells, from 4 errors (20 new, 280 still failing)`."""
    by_cell = {hit.cell.id: hit.result.tests for error in errors for hit in error.hits}
    counts = [tests.failed for tests in by_cell.values() if tests]
    size = f"{counted(sum(counts), 'failed test')} in {counted(len(counts), 'cell')}"
    failures = [hit.failure for error in errors for hit in error.hits]
    if sum(counts) > len(failures):
        size += f"; the first {MOST_NAMED} of each cell are"
    else:
        size += ","
    trends = ", ".join(tags(failures))
    return f"{size} from {counted(len(errors), 'error')}" + (f" ({trends})" if trends else "")


def tags(failures: Sequence[Failure]) -> list[str]:
    """Say how many are new, still failing and flaky. What holds for all has no number."""
    counts = {words: sum(f.trend == name for f in failures) for name, words in _TRENDS.items()}
    counts["flaky"] = sum(failure.is_flaky for failure in failures)
    return [
        words if count == len(failures) else f"{count} {words}"
        for words, count in counts.items()
        if count
    ]


def totals(record: Record) -> str | None:
    """Count the tests of every cell."""
    has_tests = any(result.tests for result in record.all_results)
    return wording.test_counts(together(record.all_results)) if has_tests else None


def together(results: Iterable[Result]) -> Tests:
    each = [result.tests for result in results if result.tests]
    return Tests(
        passed=sum(tests.passed for tests in each),
        failed=sum(tests.failed for tests in each),
        skipped=sum(tests.skipped for tests in each),
        failures=tuple(failure for tests in each for failure in tests.failures),
    )


def flaky(record: Record) -> dict[str, list[str]]:
    """Return the tests that passed only when tried again, each with its cells."""
    found: dict[str, list[str]] = defaultdict(list)
    for result in record.all_results:
        for name in result.tests.flaky if result.tests else ():
            found[name].append(result.id)
    return found


def tracebacks(record: Record, hits: Iterable[Hit], most_bytes: int) -> dict[tuple[str, str], str]:
    """Read the end of these failures' details, by cell and test. Each file is read once."""
    wanted: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for hit in hits:
        assert hit.result.tests
        wanted[hit.cell.id, hit.result.tests.file].add(hit.failure.name)
    found = {}
    for (cell_id, file), names in wanted.items():
        for case in read_cases(record.file(file)):
            if case.status == "failed" and case.name in names:
                lines = case.details.splitlines()
                found[cell_id, case.name] = wording.last_that_fit(lines, most_bytes)
                names.remove(case.name)
                if not names:
                    break
    return found


def short_name(name: str, limit: int = 160) -> str:
    """Cut a long name in the middle, as its end tells it from the others."""
    line = one_line(name, len(name) + 1)
    half = limit // 2
    return line if len(line) <= limit else f"{line[: half - 1]}…{line[-half:]}"


def _parameters(hit: Hit) -> list[str]:
    return [hit.failure.name.partition("[")[2], *hit.cell.matrix.values()]


def _new_first(hit: Hit) -> tuple[bool, bool]:
    return hit.result.is_excused, hit.failure.trend != "new"


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))

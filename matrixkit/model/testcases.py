"""The tests that ran inside a cell."""

from __future__ import annotations

from typing import Literal

from matrixkit.model.settings import Value
from matrixkit.model.text import digest

CaseStatus = Literal["passed", "failed", "skipped"]
# A result names this many failed tests, and as many flaky ones. Its file has them all.
MOST_NAMED = 1000


class Case(Value, frozen=True, kw_only=True):
    """One test's last result. A record has a file of these, one to a line."""

    # pytest's node id, or a JUnit file's class name and name.
    name: str
    status: CaseStatus
    seconds: float = 0.0
    # One line: why it failed, or was skipped.
    message: str = ""
    # Of a failure: the end of its traceback, the rank, and the innermost frame in the user's code.
    details: str = ""
    rank: int | None = None
    frame: str | None = None


class Failure(Value, frozen=True, kw_only=True):
    name: str
    message: str
    rank: int | None = None
    frame: str | None = None
    trend: Literal["new", "still"] | None = None
    # Whether it has failed and then passed before, in the cell's recent runs.
    is_flaky: bool = False


class Tests(Value, frozen=True, kw_only=True):
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    # In the order in which they failed.
    failures: tuple[Failure, ...] = ()
    # Tests that failed and then passed, in this attempt or after an earlier one.
    flaky: tuple[str, ...] = ()
    # The commonest reason for a skip.
    skip_reason: str | None = None
    # The file of every `Case`, from the record folder.
    file: str | None = None
    # The tests that passed, of those that failed in the cell's recent runs. As in `PastTests`.
    recovered: str = ""


def name_key(name: str) -> str:
    return digest(name)[:10]


class PastTests(Value, frozen=True, kw_only=True):
    """What history keeps of a run's tests: each one's `name_key`, with spaces between."""

    failed: str = ""
    flaky: str = ""
    recovered: str = ""
    has_more_failures: bool = False

    @classmethod
    def of(cls, tests: Tests) -> PastTests:
        return cls(
            failed=" ".join(name_key(failure.name) for failure in tests.failures),
            flaky=" ".join(map(name_key, tests.flaky)),
            recovered=tests.recovered,
            has_more_failures=tests.failed > len(tests.failures),
        )

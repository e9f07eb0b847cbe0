"""Gathering an attempt's tests from pytest's sessions and from JUnit files."""

from __future__ import annotations

import heapq
import math
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from matrixkit.agent.masking import Secrets
from matrixkit.judge.cases.junit_files import JunitError, JunitFile
from matrixkit.judge.cases.pytest_sessions import PytestSession
from matrixkit.judge.cases.runs import (
    FAILURES,
    CaseRun,
    Cleaner,
    RunTable,
    failure_order,
    result_of,
)
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.testcases import MOST_NAMED, Case, CaseStatus, Failure, Tests
from matrixkit.model.text import one_line, some
from matrixkit.record.cases import write_cases

_MOST_PROBLEMS = 20
_MOST_IN_JUNIT_FILE = 500_000


@dataclass(frozen=True)
class Collected:
    tests: Tests | None = None
    # JUnit files that could not be read.
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The runs behind `tests.failures`.
    failures: tuple[CaseRun, ...] = ()
    # Whether any test was not skipped. One that failed as expected did run.
    has_run: bool = False
    # Of each of pytest's sessions. None for one that was killed.
    exit_statuses: tuple[int | None, ...] = ()
    junit_files: tuple[str, ...] = ()
    # What kept the tests from being gathered.
    fault: MachineError | None = None


class CaseCollector:
    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        self._settings = settings
        self._cleaner = Cleaner(secrets)
        self._table = RunTable()
        self._exit_statuses: list[int | None] = []
        # By name and worker: when its last copy was made, and what is wrong with that.
        self._junit_files: dict[tuple[str, int], tuple[float, str | None]] = {}
        self._fault: MachineError | None = None

    def __enter__(self) -> CaseCollector:
        return self

    def __exit__(self, *_: object) -> None:
        self._table.close()

    def add_pytest(self, content: IO[bytes], worker: int) -> None:
        """Read the file of one pytest session."""
        session = PytestSession(self._cleaner, self._settings, worker)
        with self._noting_faults():
            self._table.add(session.read(content), is_junit=False)
        self._exit_statuses.append(session.exit_status)
        if session.is_damaged:
            problem = "some of pytest's results were lost, as their file is damaged"
            self._fault = MachineError(problem, "check that the disk has room", cause="disk")

    def add_junit(
        self, path: str, content: IO[bytes], worker: int, step: int | None = None
    ) -> None:
        """Read one JUnit file, as it was after that step or else at the job's end."""
        shown = self._cleaner.name(path)
        order = math.inf if step is None else step
        problem = None
        try:
            with self._noting_faults():
                runs = JunitFile(path, self._cleaner, worker).read(content)
                self._table.add(_numbered(runs, order), is_junit=True)
        except JunitError as error:
            problem = f"the JUnit file {shown} {self._cleaner.message(str(error))}"
        # Only the last copy must be whole: a service may have been writing it after a step.
        if order >= self._junit_files.get((shown, worker), (0, None))[0]:
            self._junit_files[shown, worker] = (order, problem)

    def finish(self, record_folder: Path, file_name: str) -> Collected:
        """Write every test to `file_name` in the record, and sum them up."""
        summary = _Summary()
        with self._noting_faults(OSError):
            if self._junit_files and self._exit_statuses:
                self._table.drop_repeats_in_junit()
            cases = (
                summary.add(runs, is_ambiguous=len(tests) > 1)
                for tests in self._table.by_name()
                for runs in tests
            )
            if first := next(cases, None):
                write_cases(record_folder / file_name, chain([first], cases))
        problems = [problem for _, problem in self._junit_files.values() if problem]
        return Collected(
            tests=summary.tests(None if self._fault else file_name),
            problems=tuple(problems[:_MOST_PROBLEMS]),
            warnings=self._warnings(),
            failures=tuple(summary.first_failures()),
            has_run=summary.has_run,
            exit_statuses=tuple(self._exit_statuses),
            junit_files=tuple(name for name, _ in self._junit_files),
            fault=self._fault,
        )

    def _warnings(self) -> tuple[str, ...]:
        if not self._settings.junit or self._junit_files:
            return ()
        return (f"it wrote no JUnit file that matches {some(self._settings.junit, 3)}",)

    @contextmanager
    def _noting_faults(self, *others: type[Exception]) -> Iterator[None]:
        faults: tuple[type[Exception], ...] = (sqlite3.OperationalError, *others)
        try:
            yield
        except faults as error:
            problem = f"its tests could not be recorded: {one_line(str(error))}"
            self._fault = self._fault or MachineError(problem, "free some space", cause="disk")


def _numbered(runs: Iterator[CaseRun], order: float) -> Iterator[CaseRun]:
    """Tell apart the tests of one name in a JUnit file. Jest, for one, allows them."""
    seen: Counter[int] = Counter()
    for count, run in enumerate(runs):
        if count == _MOST_IN_JUNIT_FILE:
            raise JunitError(f"has more than {_MOST_IN_JUNIT_FILE:,} tests")
        run.session = run.failed_at = order
        key = hash(run.name)
        number = seen[key] + 1
        if run.status != "retried":
            seen[key] = number
        if number > 1:
            run.name += f" ({number})"
        yield run


def _status(run: CaseRun) -> CaseStatus:
    if run.status in FAILURES:
        return "failed"
    return "passed" if run.status == "passed" else "skipped"


class _Summary:
    def __init__(self) -> None:
        self.counts: Counter[CaseStatus] = Counter()
        self.has_run = False
        self._failures: list[CaseRun] = []
        self._flaky: list[str] = []
        self._skip_reasons: Counter[str] = Counter()

    def add(self, runs: list[CaseRun], *, is_ambiguous: bool) -> Case:
        """Count one test, and return its result. `is_ambiguous` if another has the same name."""
        result = result_of(runs)
        if is_ambiguous and (result.file or result.root):
            result.name += f" (in {result.file or result.root})"
        status = _status(result)
        self.counts[status] += 1
        self.has_run = self.has_run or any(run.status != "skipped" for run in runs)
        if status == "failed":
            self._failures.append(result)
            if len(self._failures) >= 2 * MOST_NAMED:
                self._failures = self.first_failures()
        elif status == "passed":
            has_failed = len(runs) > 1 and any(run.status in FAILURES for run in runs)
            if has_failed and len(self._flaky) < MOST_NAMED:
                self._flaky.append(result.name)
        elif result.message in self._skip_reasons or len(self._skip_reasons) < MOST_NAMED:
            self._skip_reasons[result.message] += 1
        return Case(
            name=result.name,
            status=status,
            seconds=result.seconds,
            message=result.message,
            # The tracebacks of 100,000 failures would take hundreds of megabytes.
            details=result.details if self.counts["failed"] <= MOST_NAMED else "",
            rank=result.rank if status == "failed" else None,
            frame=result.frame,
        )

    def first_failures(self) -> list[CaseRun]:
        return heapq.nsmallest(MOST_NAMED, self._failures, key=failure_order)

    def tests(self, file_name: str | None) -> Tests | None:
        if not self.counts:
            return None
        reasons = (reason for reason, _ in self._skip_reasons.most_common() if reason)
        return Tests(
            passed=self.counts["passed"],
            failed=self.counts["failed"],
            skipped=self.counts["skipped"],
            failures=tuple(
                Failure(name=run.name, message=run.message, rank=run.rank, frame=run.frame)
                for run in self.first_failures()
            ),
            flaky=tuple(self._flaky),
            skip_reason=next(reasons, None),
            file=file_name,
        )

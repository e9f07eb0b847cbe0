"""Cells as Nox sessions. One invocation of Nox is one run, whatever else it queues."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import nox

from matrixkit.frontends import arguments, keywords
from matrixkit.frontends.messages import complain, program
from matrixkit.frontends.nox_hooks import Answer, Hooks, NoxRequest
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line
from matrixkit.plan import patterns
from matrixkit.plan.project import Project, load_project
from matrixkit.plan.selection import Selection, select
from matrixkit.report.invocation import Invocation
from matrixkit.run.options import RunOptions

if TYPE_CHECKING:
    from matrixkit.frontends.attended import AttendedRun


@contextmanager
def _errors_end_nox() -> Iterator[None]:
    try:
        yield
    except MatrixkitError as error:
        raise SystemExit(complain(error)) from None


def register(config: str | os.PathLike[str] | None) -> None:
    def examples(session: nox.Session, cell: str) -> None:
        session.error("matrixkit's hooks did not take over this session; use 'matrixkit run'")

    with _errors_end_nox():
        if patterns.SESSION in nox.registry.get():
            raise UsageError(
                f"the noxfile already has a session named {patterns.SESSION}",
                "rename it, and call register_sessions() once",
            )
        project = load_project(None if config is None else Path(config))
        Hooks(_Cells(project), examples).install()
    cells = [nox.param(c.id, id=c.id, tags=c.settings.tags) for c in project.cells.values()]
    nox.session(name=patterns.SESSION, python=False, default=False)(
        nox.parametrize("cell", cells)(examples)
    )


class _Cells:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._by_id: set[str] = set()
        self._by_wildcard: set[str] = set()
        self._request: NoxRequest | None = None
        self._selection: Selection | None = None
        self._options = RunOptions()
        self._attended: AttendedRun | None = None

    def expand(self, name: str) -> list[str] | None:
        if name != patterns.SESSION and patterns.unwrap(name) == name:
            return None
        pattern = "*" if name == patterns.SESSION else patterns.unwrap(name)
        with _errors_end_nox():
            named = patterns.select([pattern], self._project.cells)
        (self._by_id if pattern in named else self._by_wildcard).update(named)
        return [each for each in self._project.cells if each in named]

    def matches(self, expression: str, words: Sequence[str]) -> bool:
        with _errors_end_nox():
            return keywords.matches(expression, words)

    def fail(self, error: UsageError) -> None:
        raise SystemExit(complain(error))

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        self._request = request
        if not ids:
            return []
        here = Path(request.invoked_from)
        parser = arguments.Parser(prog="matrixkit run", allow_abbrev=False)
        arguments.add_run_options(parser)
        with _errors_end_nox():
            given = parser.parse_intermixed_args(request.arguments)
            criteria = arguments.criteria(given, self._project, here)
            criteria = replace(criteria, among=ids, named=self._named(ids, request))
            self._selection = select(self._project, criteria)
        options = arguments.run_options(given, here)
        self._options = replace(
            options,
            max_parallel=options.max_parallel or request.jobs,
            fail_fast=options.fail_fast or request.stop_on_first_error,
        )
        if not self._selection.cells and not request.only_listing:
            # An empty shard still has a record, and says why it is empty.
            with _errors_end_nox():
                attended = self._begin()
            if attended.finish().verdict is not ExitCode.GREEN:
                raise SystemExit(attended.finish().verdict)
            attended.give_up_control()
        return [cell.id for cell in self._selection.cells]

    def _named(self, ids: Sequence[str], request: NoxRequest) -> set[str]:
        """The cells that were asked for clearly enough for a manual one to run."""
        if request.by_tag:
            return set(ids)
        return self._by_id if request.by_keyword else self._by_id | (set(ids) - self._by_wildcard)

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> Answer:
        with _errors_end_nox():
            if self._selection is None:
                # No cell was named: one of the user's sessions has called `notify`.
                assert self._request
                self._by_id.update([cell_id, *following])
                self.queued([cell_id, *following], replace(self._request, arguments=[]))
            attended = self._attended or self._begin()
            if cell_id not in attended.run.results:
                self._execute(attended, [cell_id, *following])
        if attended.run.was_interrupted:
            raise KeyboardInterrupt
        answer = _answer(attended.run.results[cell_id])
        if is_last and attended.finish().verdict is not ExitCode.GREEN:
            red = any(result.is_red for result in attended.run.results.values())
            if not red and answer.status != "FAILED":
                answer = Answer(
                    "FAILED", f"the run has no verdict ({answer.reason or 'see below'})"
                )
        attended.give_up_control()
        return answer

    def _begin(self) -> AttendedRun:
        from matrixkit.frontends.attended import AttendedRun

        # Nox has the root logger print everything, which for these is each request's URL.
        for library in (
            "docker",
            "urllib3",
            "httpx",
            "httpx2",
            "httpcore",
            "httpcore2",
            "filelock",
        ):
            logging.getLogger(library).setLevel(logging.ERROR)
        assert self._selection
        self._attended = AttendedRun(self._project, self._selection, self._options)
        # Nox has no hook after its own summary, and -x or Ctrl-C may end it anywhere.
        atexit.register(self._summarise)
        return self._attended

    def _execute(self, attended: AttendedRun, ids: list[str]) -> None:
        assert self._selection
        planned = {cell.id for cell in self._selection.cells}
        try:
            if not planned.issuperset(ids):
                raise UsageError(
                    "a session cannot notify a cell once the run has begun",
                    "name the cell with -s, or list it under the session's requires",
                )
            attended.execute([each for each in ids if each not in attended.run.results])
        except UsageError:
            if not attended.run.results:
                atexit.unregister(self._summarise)
            raise

    def _summarise(self) -> None:
        assert self._attended
        assert self._request
        here = Path(self._request.invoked_from)
        noxfile = os.path.relpath(self._request.noxfile, here)
        words = (*program("nox"), *(() if noxfile == "noxfile.py" else ("-f", noxfile)))
        self._attended.summarise(Invocation(words, through_nox=True), here)


def _answer(result: Result) -> Answer:
    reason = result.outcome.reason and one_line(result.outcome.reason)
    if result.status.is_pass:
        return Answer("SUCCESS", seconds=result.seconds)
    if result.is_excused:
        return Answer("SKIPPED", f"{result.status.value}, but in quarantine", result.seconds)
    # What cancelled a cell is red itself, and under -x Nox must go on until it gets there.
    if result.status in (Status.SKIPPED, Status.CANCELLED):
        return Answer("SKIPPED", reason, result.seconds)
    # The summary gives the reason, once for all the cells that share it.
    return Answer("FAILED", f"{result.status.value} ({result.outcome.cause})", result.seconds)

"""The run behind the cells' Nox sessions. Nothing here uses Nox itself."""

from __future__ import annotations

import atexit
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.cli import arguments, debug_log
from matrixkit.cli.crash import crashes, passed_through
from matrixkit.cli.messages import complain, program
from matrixkit.cli.signals import stop_like_ctrl_c
from matrixkit.cli.starting import RunStart
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.gc import without_garbage_collection
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line
from matrixkit.nox.command_line import read_command_line
from matrixkit.plan import patterns
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Selection, select
from matrixkit.run.options import RunOptions
from matrixkit.source.listing import list_source

if TYPE_CHECKING:
    from matrixkit.cli.attended import AttendedRun

_log = logging.getLogger(__name__)

_TALKATIVE = ("docker", "urllib3", "httpx", "httpx2", "httpcore", "httpcore2", "filelock")


@dataclass(frozen=True)
class NoxRequest:
    """What the user asked of Nox."""

    arguments: list[str]
    jobs: int | None
    stop_on_first_error: bool
    invoked_from: str
    noxfile: str
    runs_nothing: bool
    tags: list[str]


@dataclass(frozen=True)
class Answer:
    """A cell's result, with the name of one of Nox's statuses."""

    status: str
    reason: str | None = None
    seconds: float = 0.0

    @property
    def is_red(self) -> bool:
        return self.status in ("FAILED", "ABORTED")


def is_our_name(name: str) -> bool:
    """Whether a session name stands for cells."""
    return name == patterns.SESSION or patterns.unwrap(name) != name


class NoSessionsError(KeyError):
    """Nox reports a KeyError from its filters in its own words, and exits 3."""


@contextmanager
def errors_end_nox() -> Iterator[None]:
    """End Nox with the exit status that the command line has for an error or a crash."""
    try:
        yield
    except MatrixkitError as error:
        raise SystemExit(complain(error)) from None
    except Exception as error:
        if isinstance(error, NoSessionsError) or passed_through(error, "nox"):
            raise
        crashes.add(error)
        raise SystemExit(ExitCode.NO_VERDICT) from None


def report_crashes() -> None:
    """Call at exit, so that the message is the last thing printed."""
    if crashes.errors:
        status = crashes.conclude()
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        # Nothing else can change the status once Nox has returned.
        os._exit(status)


class Cells:
    """One run, which goes on across all the sessions that Nox has queued."""

    def __init__(self, project: Project, start: RunStart) -> None:
        self._start = start
        self._project = project
        self._by_id: set[str] = set()
        self._has_failed = False
        self._source_may_have_changed = False
        self._request: NoxRequest | None = None
        self._selection: Selection | None = None
        self._options = RunOptions()
        self._attended: AttendedRun | None = None

    def expand(self, name: str) -> list[str] | None:
        """The cells that a session name stands for; None if it is not one of ours."""
        if not is_our_name(name):
            return None
        pattern = "*" if name == patterns.SESSION else patterns.unwrap(name)
        try:
            named = patterns.select([pattern], self._project.cells)
        except UsageError:
            with nullcontext() if read_command_line().runs_nothing else self._start:
                raise
        self._by_id.update(named & {pattern, pattern.rstrip("/")})
        return [each for each in self._project.cells if each in named]

    def refuse_bare(self, name: str) -> None:
        """Nox has no such session: it may be a pattern that lacks its `examples(...)`."""
        if patterns.matches(name, self._project.cells):
            raise UsageError(
                f"there is no session {name!r}",
                f"for those cells, write -s {shlex.quote(patterns.session_name(name))}",
            )

    def other_session_starts(self) -> None:
        self._source_may_have_changed = True

    def nox_stops(self, *, interrupted: bool) -> None:
        """Cells that never had their turn get a record too, or the latest would be an old one."""
        if self._request and not self._request.runs_nothing and not self._options.shell:
            attended = self._attended or self._begin()
            if interrupted:
                attended.run.interrupt()
            attended.finish()

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        """Call when it is known what Nox will run. Returns the cells that stay in its queue."""
        with nullcontext() if request.runs_nothing else self._start:
            return self._select(ids, request)

    def _select(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        if self._attended:
            raise UsageError(
                "a session cannot notify more cells once the run has begun",
                "name them with -s, or list them under the session's requires",
            )
        stop_like_ctrl_c()
        self._request = request
        here = Path(request.invoked_from)
        parser = arguments.Parser(prog="matrixkit run", allow_abbrev=False)
        arguments.add_run_options(parser)
        arguments.add_verbose_option(parser)
        given = parser.parse_intermixed_args(request.arguments)
        debug_log.configure(verbose="verbose" in given)
        _log.debug("Nox has queued %d cells for %s", len(ids), request)
        cells, tags = self._project.cells, set(request.tags)
        named = self._by_id | {each for each in ids if tags & {*cells[each].settings.tags}}
        criteria = replace(arguments.criteria(given, self._project, here), among=ids, named=named)
        self._selection = select(self._project, criteria)
        options = arguments.run_options(given, here)
        self._options = replace(
            options,
            max_parallel=options.max_parallel or request.jobs,
            fail_fast=options.fail_fast or request.stop_on_first_error,
        )
        if self._options.shell and not request.runs_nothing:
            from matrixkit.cli.visiting import refuse_what_cannot_be

            refuse_what_cannot_be(self._selection, self._options)
        if not self._selection.cells and not request.runs_nothing:
            # An empty shard still has a record, and says why it is empty.
            attended = self._begin()
            if attended.finish().verdict is not ExitCode.GREEN:
                raise SystemExit(attended.finish().verdict)
            attended.give_up_control()
        return [cell.id for cell in self._selection.cells]

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> Answer:
        """`following` are the cells that come right after it, with no other session between."""
        assert self._request
        with self._start:
            attended = self._attended or self._begin()
            if cell_id not in attended.run.results:
                self._execute(attended, [cell_id, *following])
        if attended.run.was_interrupted:
            raise KeyboardInterrupt
        if attended.shell_status is not None:
            raise SystemExit(attended.shell_status)
        answer = _answer(attended.run.results[cell_id], self._request)
        self._has_failed |= answer.is_red
        if is_last and attended.finish().verdict is not ExitCode.GREEN and not self._has_failed:
            answer = Answer("FAILED", f"the run has no verdict ({answer.reason or 'see below'})")
        attended.give_up_control()
        return answer

    def _begin(self) -> AttendedRun:
        with without_garbage_collection():
            from matrixkit.cli.attended import AttendedRun

        # Nox has the root logger print everything, which for these is each request's URL.
        for library in _TALKATIVE:
            logging.getLogger(library).setLevel(logging.ERROR)
        assert self._selection
        if self._source_may_have_changed:
            self._project = replace(self._project, source=list_source(self._project.root))
        self._attended = AttendedRun(self._project.context, self._selection, self._options)
        # Nox has no hook after its own summary, and -x or Ctrl-C may end it anywhere.
        atexit.register(self._summarise)
        return self._attended

    def _execute(self, attended: AttendedRun, ids: list[str]) -> None:
        try:
            attended.execute([each for each in ids if each not in attended.run.results])
        except UsageError:
            if not attended.run.results:
                atexit.unregister(self._summarise)
            raise

    def _summarise(self) -> None:
        from matrixkit.report.invocation import Invocation

        assert self._attended
        assert self._request
        here = Path(self._request.invoked_from)
        noxfile = os.path.relpath(self._request.noxfile, here)
        words = (*program("nox"), *(() if noxfile == "noxfile.py" else ("-f", noxfile)))
        try:
            self._attended.summarise(Invocation(words, through_nox=True), here)
        except Exception as error:
            crashes.add(error)


def _answer(result: Result, request: NoxRequest) -> Answer:
    reason = result.outcome.reason and one_line(result.outcome.reason)
    if result.status.is_pass:
        return Answer("SUCCESS", seconds=result.seconds)
    if result.is_excused:
        return Answer("SKIPPED", f"{result.status.value}, but in quarantine", result.seconds)
    # What cancelled a cell is red itself, and under -x Nox must go on until it gets there.
    is_cancelled = result.status is Status.CANCELLED
    if result.status is Status.SKIPPED or (is_cancelled and request.stop_on_first_error):
        return Answer("SKIPPED", reason, result.seconds)
    if is_cancelled:
        return Answer("ABORTED", reason, result.seconds)
    # The summary gives the reason, once for all the cells that share it.
    return Answer("FAILED", f"{result.status.value} ({result.outcome.cause})", result.seconds)

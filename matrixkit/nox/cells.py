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
from typing import TYPE_CHECKING, NamedTuple

from matrixkit.cli import arguments, debug_log
from matrixkit.cli.crash import crashes, passed_through
from matrixkit.cli.process import interrupt_on_stop_signals, print_error, program
from matrixkit.cli.run_start import RunStart
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.gc import without_garbage_collection
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line
from matrixkit.nox.command_line import read_command_line
from matrixkit.plan import patterns
from matrixkit.plan.needs import ids_with_needs
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Selection, select
from matrixkit.run.options import RunOptions
from matrixkit.source.listing import list_source

if TYPE_CHECKING:
    from matrixkit.cli.console_run import ConsoleRun

_log = logging.getLogger(__name__)
_NOISY_LIBRARIES = ("docker", "urllib3", "httpx", "httpx2", "httpcore", "httpcore2", "filelock")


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


class SessionResult(NamedTuple):
    """A cell's result, with the name of one of Nox's statuses."""

    status: str
    reason: str | None = None
    seconds: float = 0.0

    @property
    def is_red(self) -> bool:
        return self.status in ("FAILED", "ABORTED")


def names_cells(name: str) -> bool:
    """Whether a session name stands for cells."""
    return name == patterns.SESSION or patterns.unwrap(name) != name


class NoSessionsError(KeyError):
    """Nox reports a KeyError from its filters in its own words, and exits 3."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End Nox with the exit status that the command line has for an error or a crash."""
    try:
        yield
    except MatrixkitError as error:
        raise SystemExit(print_error(error)) from None
    except Exception as error:
        if isinstance(error, NoSessionsError) or passed_through(error, "nox"):
            raise
        crashes.add(error)
        raise SystemExit(ExitCode.NO_VERDICT) from None


def report_crashes() -> None:
    """Report any crash and exit 3. This runs at exit, so that its message comes last."""
    if crashes.errors:
        status = crashes.conclude()
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        # Nothing else can change the status once Nox has returned.
        os._exit(status)


class NoxRun:
    """One run, which goes on across all the sessions that Nox has queued."""

    def __init__(self, project: Project, start: RunStart) -> None:
        self._start = start
        self._project = project
        self._by_id: set[str] = set()
        self._has_failed = False
        self._brief = False
        self._source_may_have_changed = False
        self._request: NoxRequest | None = None
        self._selection: Selection | None = None
        self._options = RunOptions()
        self._console_run: ConsoleRun | None = None

    def expand(self, name: str) -> list[str] | None:
        """Return the cells that a session name stands for, or None if it is not ours."""
        if not names_cells(name):
            return None
        pattern = "*" if name == patterns.SESSION else patterns.unwrap(name)
        try:
            named = patterns.select([pattern], self._project.cells)
        except UsageError:
            with nullcontext() if read_command_line().runs_nothing else self._start:
                raise
        self._by_id.update(named & {pattern, pattern.rstrip("/")})
        return [each for each in self._project.cells if each in named]

    def reject_bare_pattern(self, name: str) -> None:
        """Raise if an unknown session name is a pattern that lacks its `examples(...)`."""
        if patterns.matches(name, self._project.cells):
            raise UsageError(
                f"there is no session {name!r}",
                f"for those cells, write -s {shlex.quote(patterns.session_name(name))}",
            )

    def with_needs(self, ids: Sequence[str]) -> list[str]:
        """List those that are selected, each after the cells that it needs."""
        assert self._selection
        selected = {cell.id: cell for cell in self._selection.cells}
        return ids_with_needs(ids, selected)

    def other_session_starts(self) -> None:
        self._source_may_have_changed = True

    def nox_stops(self, *, interrupted: bool) -> None:
        """Record the cells that never started, or an older run would pass for the latest."""
        if self._request and not self._request.runs_nothing and not self._options.shell:
            console_run = self._console_run or self._begin()
            if interrupted:
                console_run.run.interrupt()
            console_run.finish()

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        """Apply the options after `--` to Nox's queue. Returns the cells that stay in it."""
        with nullcontext() if request.runs_nothing else self._start:
            return self._select(ids, request)

    def _select(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        if self._console_run:
            raise UsageError(
                "a session cannot notify more cells once the run has begun",
                "name them with -s, or list them under the session's requires",
            )
        interrupt_on_stop_signals()
        self._request = request
        here = Path(request.invoked_from)
        parser = arguments.Parser(prog="matrixkit run", allow_abbrev=False)
        arguments.add_run_options(parser)
        arguments.add_verbose_option(parser)
        arguments.add_quiet_option(parser)
        args = arguments.parse_run(parser, request.arguments, "-- --")
        self._brief = "quiet" in args
        debug_log.configure(verbose="verbose" in args)
        _log.debug("Nox has queued %d cells for %s", len(ids), request)
        cells, tags = self._project.cells, set(request.tags)
        named = self._by_id | {each for each in ids if tags & {*cells[each].settings.tags}}
        criteria = replace(arguments.criteria(args, self._project, here), among=ids, named=named)
        self._selection = select(self._project, criteria)
        options = arguments.run_options(args, here)
        self._options = replace(
            options,
            max_parallel=options.max_parallel or request.jobs,
            fail_fast=options.fail_fast or request.stop_on_first_error,
        )
        if self._options.shell and not request.runs_nothing:
            from matrixkit.cli.debug_shell import check_shell_options

            check_shell_options(self._selection, self._options)
        if not self._selection.cells and not request.runs_nothing:
            # An empty shard still has a record, and says why it is empty.
            console_run = self._begin()
            verdict = console_run.finish().verdict
            if verdict is not ExitCode.GREEN:
                raise SystemExit(verdict)
            console_run.give_up_control()
        return [cell.id for cell in self._selection.cells]

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> SessionResult:
        """Run a cell together with those that follow it with no other session between."""
        assert self._request
        with self._start:
            console_run = self._console_run or self._begin()
            if cell_id not in console_run.run.results:
                self._execute(console_run, [cell_id, *following])
        if console_run.run.was_interrupted:
            raise KeyboardInterrupt
        if console_run.shell_status is not None:
            raise SystemExit(console_run.shell_status)
        result = _session_result(console_run.run.results[cell_id], self._request)
        self._has_failed |= result.is_red
        if is_last and console_run.finish().verdict is not ExitCode.GREEN and not self._has_failed:
            reason = f"the run has no verdict ({result.reason or 'see below'})"
            result = SessionResult("FAILED", reason)
        if is_last:
            self._blame(console_run)
        console_run.give_up_control()
        return result

    def _blame(self, console_run: ConsoleRun) -> None:
        assert self._request
        if request := self._options.blame:
            from matrixkit.cli.blame_after_run import blame_new_failures
            from matrixkit.cli.runs import Runs

            project = self._project
            runs = Runs(Path(self._request.invoked_from), project.root / project.config_name)
            blame_new_failures(console_run, project.context, request, runs, quiet=self._brief)

    def _begin(self) -> ConsoleRun:
        with without_garbage_collection():
            from matrixkit.cli.console_run import ConsoleRun

        # Nox has the root logger print everything, which for these is each request's URL.
        for library in _NOISY_LIBRARIES:
            logging.getLogger(library).setLevel(logging.ERROR)
        assert self._selection
        if self._source_may_have_changed:
            self._project = replace(self._project, source=list_source(self._project.root))
        self._console_run = ConsoleRun(
            self._project.context, self._selection, self._options, brief=self._brief
        )
        # Nox has no hook after its own summary, and -x or Ctrl-C may end it anywhere.
        atexit.register(self._summarise)
        return self._console_run

    def _execute(self, console_run: ConsoleRun, ids: list[str]) -> None:
        try:
            console_run.execute([each for each in ids if each not in console_run.run.results])
        except UsageError:
            if not console_run.run.results:
                atexit.unregister(self._summarise)
            raise

    def _summarise(self) -> None:
        from matrixkit.report.invocation import Invocation

        assert self._console_run
        assert self._request
        here = Path(self._request.invoked_from)
        noxfile = os.path.relpath(self._request.noxfile, here)
        words = () if noxfile == "noxfile.py" else ("-f", noxfile)
        invocation = Invocation(program("nox"), words, through_nox=True)
        try:
            self._console_run.summarise(invocation, here)
        except Exception as error:
            crashes.add(error)


def _session_result(result: Result, request: NoxRequest) -> SessionResult:
    reason = result.outcome.reason and one_line(result.outcome.reason)
    if result.status.is_pass:
        return SessionResult("SUCCESS", seconds=result.seconds)
    if result.is_excused:
        return SessionResult("SKIPPED", f"{result.status.value}, but in quarantine", result.seconds)
    # What cancelled a cell is red itself, and under -x Nox must go on until it gets there.
    is_cancelled = result.status is Status.CANCELLED
    if result.status is Status.SKIPPED or (is_cancelled and request.stop_on_first_error):
        return SessionResult("SKIPPED", reason, result.seconds)
    if is_cancelled:
        return SessionResult("ABORTED", reason, result.seconds)
    # The summary gives the reason, once for all the cells that share it.
    reason = f"{result.status.value} ({result.outcome.cause})"
    return SessionResult("FAILED", reason, result.seconds)

"""Wrappers around Nox's internals, which give one session for each cell and a view of the queue.

They are installed only once `self_test` has seen them work. Each passes on the arguments that
it does not know, since Nox adds some from release to release.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import wraps
from itertools import groupby, takewhile
from types import SimpleNamespace
from typing import Any

from nox import registry
from nox.manifest import Manifest
from nox.sessions import Result, SessionRunner, Status

from matrixkit.model.errors import UsageError
from matrixkit.model.gc import without_garbage_collection
from matrixkit.nox.cells import (
    NoSessionsError,
    NoxRequest,
    NoxRun,
    SessionResult,
    exit_on_error,
    names_cells,
)
from matrixkit.nox.command_line import matches_keywords, nox_can_parse
from matrixkit.nox.log_filter import RepeatFilter
from matrixkit.plan.patterns import SESSION

Guard = Callable[[], AbstractContextManager[None]]
_OWNERS: dict[str, type] = {
    "make_session": Manifest,
    "filter_by_name": Manifest,
    "add_dependencies": Manifest,
    "list_all_sessions": Manifest,
    "notify": Manifest,
    "get_direct_dependencies": SessionRunner,
    "execute": SessionRunner,
}
_ORIGINALS: dict[str, Callable[..., Any]] = {
    name: getattr(owner, name) for name, owner in _OWNERS.items()
}


class Hooks:
    """One noxfile's wrappers. If Nox loads several noxfiles, the last installed takes over."""

    def __init__(self, run: NoxRun, function: Callable[..., Any]) -> None:
        self.repeats = RepeatFilter()
        self._run = run
        self._function = function
        self._runners: dict[str, SessionRunner] = {}
        self._ids: dict[SessionRunner, str] = {}
        self._keywords: str | None = None
        self._request: NoxRequest | None = None
        self._filtered_by_name = False
        # The cells that were asked for, and those of them that the options after `--` left.
        self._requested: list[str] | None = None
        self._selected: set[str] = set()
        self._started: set[str] = set()

    def install(self, guard: Guard = exit_on_error) -> None:
        """Replace Nox's methods. Each call of one runs inside `guard`."""
        for name, owner in _OWNERS.items():
            setattr(owner, name, _as_method(getattr(self, name), _ORIGINALS[name], guard))

    @staticmethod
    def uninstall() -> None:
        for name, owner in _OWNERS.items():
            setattr(owner, name, _ORIGINALS[name])

    def make_session(self, manifest: Any, name: str, func: Any, *args: Any, **named: Any) -> Any:
        if name != SESSION:
            return _ORIGINALS["make_session"](manifest, name, func, *args, **named)
        if inspect.unwrap(func) is not self._function:
            raise _name_taken()
        config = manifest._config
        if config.keywords and not nox_can_parse(config.keywords):
            # Nox would refuse or misread it, so `_apply_filters` applies it.
            self._keywords = config.keywords
            config.keywords = "True"
        # A cell's Python is its image's, so --force-python must not make copies of it.
        extra_pythons = config.extra_pythons
        config.extra_pythons = None
        with without_garbage_collection():
            runners = _ORIGINALS["make_session"](manifest, name, func, *args, **named)
        config.extra_pythons = extra_pythons
        # Or --python would drop every cell, and Nox be green on the sessions that are left.
        if config.pythons:
            for runner in runners:
                runner.func.python = config.pythons[0]
        self._runners = {each.func.call_spec["cell"]: each for each in runners}
        self._ids = {runner: cell for cell, runner in self._runners.items()}
        return runners

    def filter_by_name(self, manifest: Any, given: Iterable[str], *args: Any, **named: Any) -> None:
        self._filtered_by_name = True
        theirs = [each for each in manifest._queue if each not in self._ids]
        everything = manifest._all_sessions
        queue = []
        for name in _names(manifest._config, given):
            if (ids := self._run.expand(name)) is not None:
                queue += [self._runners[each] for each in ids]
                continue
            manifest._queue = manifest._all_sessions = theirs
            try:
                _ORIGINALS["filter_by_name"](manifest, [name], *args, **named)
            except KeyError:
                self._run.reject_bare_pattern(name)
                raise
            finally:
                manifest._all_sessions = everything
            queue += manifest._queue
        manifest._queue = list(dict.fromkeys(queue))

    def add_dependencies(self, manifest: Any, *args: Any, **named: Any) -> None:
        if self._requested is None:
            self._apply_filters(manifest)
        # Nox parses every session's name for this, which is slow at ten thousand cells.
        if args or named or any(each.func.requires for each in manifest._queue):
            _ORIGINALS["add_dependencies"](manifest, *args, **named)
        # Nox calls this again for a notified session, which may require cells.
        self._select(manifest, self._queued_cells(manifest))

    def list_all_sessions(self, manifest: Any) -> Iterable[tuple[SessionRunner, bool]]:
        # Under --no-dependencies, this is the only call that follows the filters.
        if self._requested is None:
            self._apply_filters(manifest)
            self._select(manifest, self._queued_cells(manifest))
        queued = set(manifest._queue)
        return ((each, each in queued) for each in manifest._all_sessions)

    def get_direct_dependencies(self, runner: Any, *args: Any, **named: Any) -> Iterator[Any]:
        for name in runner.func.requires:
            with exit_on_error():
                ids = self._run.expand(name)
            if ids is None:
                single = copy.copy(runner)
                single.func = SimpleNamespace(requires=[name])
                yield from _ORIGINALS["get_direct_dependencies"](single, *args, **named)
            else:
                left_out = set(self._requested or ()) - self._selected
                yield from (self._runners[each] for each in ids if each not in left_out)

    def notify(
        self, manifest: Any, session: Any, posargs: Any = None, *args: Any, **named: Any
    ) -> Any:
        ids = self._run.expand(session) if isinstance(session, str) else None
        if ids is None:
            return _ORIGINALS["notify"](manifest, session, posargs, *args, **named)
        return self._select(manifest, ids, posargs)

    def execute(self, runner: Any, *args: Any, **named: Any) -> Any:
        if (cell := self._ids.get(runner)) is None:
            return self._execute_other(runner, *args, **named)
        config = runner.global_config
        status, reason, seconds = self._session_result(cell, runner)
        runner.result = Result(runner, Status[status], reason, duration=seconds)
        if not runner.result and config.stop_on_first_error:
            # The cells that ran beside it are still to be reported. Nox stops after those.
            config.stop_on_first_error = False
            runner.manifest._queue = list(takewhile(self._ids.__contains__, runner.manifest._queue))
        return runner.result

    def _session_result(self, cell: str, runner: Any) -> SessionResult:
        if runner.global_config.install_only:
            return SessionResult("SKIPPED", "--install-only runs no cell")
        if cell not in self._selected:
            raise UsageError(
                f"Nox started {cell} without matrixkit having seen it in the queue",
                "see what else changes Nox's internals; 'matrixkit run' does not need Nox",
            )
        queue = runner.manifest._queue
        following = []
        if cell not in self._started:
            following = [self._ids[each] for each in takewhile(self._ids.__contains__, queue)]
        self._started.update(following)
        is_last = not any(each in self._ids for each in queue)
        self.repeats.reported(runner.friendly_name)
        return self._run.run(cell, following, is_last=is_last)

    def _execute_other(self, runner: Any, *args: Any, **named: Any) -> Any:
        self._run.other_session_starts()
        try:
            result = _ORIGINALS["execute"](runner, *args, **named)
        except KeyboardInterrupt:
            self._run.nox_stops(interrupted=True)
            raise
        if not result and runner.global_config.stop_on_first_error:
            self._run.nox_stops(interrupted=False)
        return result

    def _apply_filters(self, manifest: Any) -> None:
        """Apply the filters that Nox has left out."""
        config = manifest._config
        kept = set(manifest._queue)
        names = _names(config, config.sessions or ())
        # Beside -t or -k Nox ignores -s, which would run far more cells than were named.
        if not self._filtered_by_name and any(map(names_cells, names)):
            manifest._queue = list(manifest._all_sessions)
            try:
                self.filter_by_name(manifest, names)
            except KeyError as error:
                raise UsageError(error.args[0], "'nox -l' lists them") from None
            manifest._queue = [each for each in manifest._queue if each in kept]
        if self._keywords is not None:
            # Nox's parallel children get their options from here.
            config.keywords = self._keywords
            manifest._queue = [
                each
                for each in manifest._queue
                if matches_keywords(self._keywords, [*each.signatures, *each.tags, each.name])
            ]
        if kept and not manifest._queue and not config.list_sessions:
            raise NoSessionsError("No sessions are left after filtering by name, tag and keyword.")

    def _queued_cells(self, manifest: Any) -> list[str]:
        return [self._ids[each] for each in manifest._queue if each in self._ids]

    def _select(self, manifest: Any, ids: list[str], arguments: Any = None) -> bool:
        """Add cells to the run. Returns whether any of them is new to it."""
        earlier = self._requested or []
        # The queue also holds the cells that are only needed, and those are in the run already.
        new = [each for each in ids if each not in self._selected]
        self._requested = list(dict.fromkeys([*earlier, *new]))
        if len(self._requested) == len(earlier):
            return False
        config = manifest._config
        self._request = self._request or _request(config)
        if arguments is not None:
            self._request = replace(self._request, arguments=list(arguments))
        self._selected = set(self._run.queued(self._requested, self._request))
        # A cell that an earlier selection left out may be in this one.
        requested = [self._runners[each] for each in self._requested]
        queue = []
        for are_cells, group in groupby([*manifest._queue, *requested], self._ids.__contains__):
            if are_cells:
                ids = self._run.with_needs([self._ids[each] for each in group])
                queue += [self._runners[each] for each in ids]
            else:
                queue += group
        manifest._queue = list(dict.fromkeys(queue))
        # Our scheduler has taken -j. Nox's would start a process, and so a run, for each cell.
        config.parallel = 1
        return True


def refuse_taken_name() -> None:
    if SESSION in registry.get():
        raise _name_taken()


def _name_taken() -> UsageError:
    return UsageError(
        f"the noxfile has another session named {SESSION}",
        "rename it, and call register_sessions() once",
    )


def _request(config: Any) -> NoxRequest:
    return NoxRequest(
        arguments=list(config.posargs),
        jobs=config.parallel,
        stop_on_first_error=config.stop_on_first_error,
        invoked_from=config.invoked_from,
        noxfile=config.noxfile,
        runs_nothing=any((config.list_sessions, config.json, config.usage, config.install_only)),
        tags=list(config.tags or ()),
    )


def _names(config: Any, given: Iterable[str]) -> list[str]:
    """Return the session names as written. Nox cuts NOXSESSION at commas, even in an id."""
    if config.provenance("sessions").name != "ENVIRONMENT":
        return list(given)
    names: list[str] = []
    for part in given:
        last = names[-1] if names else ""
        if last.startswith(f"{SESSION}(") and last.count("(") > last.count(")"):
            names[-1] += f",{part}"
        else:
            names.append(part)
    return names


def _as_method(
    hook: Callable[..., Any], original: Callable[..., Any], guard: Guard
) -> Callable[..., Any]:
    @wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        with guard():
            return hook(*arguments, **named)

    return method

"""Every use of Nox's internals. Its public API has no wildcards, and no view of a whole run."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, Protocol

from nox import manifest as nox_manifest
from nox import sessions as nox_sessions

from matrixkit.frontends import keywords
from matrixkit.frontends.messages import complain
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.garbage import without_garbage_collection
from matrixkit.plan.patterns import SESSION

Runner = nox_sessions.SessionRunner
Manifest = nox_manifest.Manifest
_HOOKED: dict[tuple[Any, str], list[str]] = {
    (Manifest, "make_session"): ["self", "name", "func", "multi"],
    (Manifest, "add_session"): ["self", "session"],
    (Manifest, "filter_by_name"): ["self", "specified_sessions"],
    (Manifest, "filter_by_python_interpreter"): ["self", "specified_pythons"],
    (Manifest, "filter_by_tags"): ["self", "tags"],
    (Manifest, "filter_by_keywords"): ["self", "keywords"],
    (Manifest, "add_dependencies"): ["self"],
    (Manifest, "list_all_sessions"): ["self"],
    (Manifest, "notify"): ["self", "session", "posargs"],
    (Runner, "get_direct_dependencies"): ["self", "sessions_by_id"],
    (Runner, "execute"): ["self"],
}
_CALLED = {(nox_sessions.Result, "__init__"): ["self", "session", "status", "reason", "duration"]}
_OPTIONS = (
    *("sessions", "tags", "keywords", "posargs", "parallel", "stop_on_first_error", "install_only"),
    *("list_sessions", "json", "usage", "extra_pythons", "invoked_from", "noxfile", "provenance"),
)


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
    status: str
    reason: str | None = None
    seconds: float = 0.0


class Cells(Protocol):
    def expand(self, name: str) -> list[str] | None:
        """The cells that a session name stands for; None if it is not one of ours."""

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        """Called when Nox knows what it will run. Returns the cells that stay in its queue."""

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> Answer:
        """`following` are the cells that come right after it, with no other session between."""

    def other_session_starts(self) -> None: ...

    def nox_stops(self, *, interrupted: bool) -> None: ...

    def refuse_bare(self, name: str) -> None:
        """Nox has no such session: it may be a pattern that lacks its `examples(...)`."""


class Hooks:
    """Nox may load several noxfiles in one process, so the last installed takes over."""

    current: Hooks
    _originals: dict[str, Callable[..., Any]] = {}

    def __init__(self, cells: Cells, function: Callable[..., Any]) -> None:
        self._cells = cells
        self._function = function
        self._runners: dict[str, Runner] = {}
        self._ids: dict[Runner, str] = {}
        self._keywords: str | None = None
        self._request: NoxRequest | None = None
        self._named = False
        # The cells that were asked for, and those of them that the options after `--` left.
        self._asked: list[str] | None = None
        self._staying: set[str] = set()
        self._answered: set[str] = set()

    def install(self) -> None:
        Hooks.current = self
        if self._originals:
            return
        for (owner, name), parameters in (_HOOKED | _CALLED).items():
            method = getattr(owner, name, None)
            found = list(inspect.signature(method).parameters) if method else []
            if found[: len(parameters)] != parameters:
                raise _moved(f"{owner.__name__}.{name}")
        for owner, name in _HOOKED:
            self._originals[name] = getattr(owner, name)
            setattr(owner, name, _dispatcher(name, self._originals[name]))

    def make_session(self, manifest: Any, name: str, func: Any, *, multi: bool = False) -> Any:
        if name != SESSION:
            return self._originals["make_session"](manifest, name, func, multi=multi)
        if inspect.unwrap(func) is not self._function:
            raise name_taken()
        _check(manifest)
        config = manifest._config
        if config.keywords and not keywords.suits_nox(config.keywords):
            # Nox refuses what is not Python before any hook of ours could read it.
            self._keywords, config.keywords = config.keywords, "True"
        # A cell's Python is its image's, so --force-python must not make copies of it.
        pythons, config.extra_pythons = config.extra_pythons, None
        with without_garbage_collection():
            runners = self._originals["make_session"](manifest, name, func, multi=multi)
        config.extra_pythons = pythons
        self._runners = {each.func.call_spec["cell"]: each for each in runners}
        self._ids = {runner: cell for cell, runner in self._runners.items()}
        return runners

    def add_session(self, manifest: Any, session: Runner) -> None:
        if session in self._ids:
            # Nox's own search for twins takes seconds at ten thousand cells.
            manifest._all_sessions.append(session)
            manifest._queue.append(session)
        else:
            self._originals["add_session"](manifest, session)

    def filter_by_name(self, manifest: Any, specified_sessions: Iterable[str]) -> None:
        self._named = True
        theirs = [each for each in manifest._queue if each not in self._ids]
        everything, queue = manifest._all_sessions, []
        for name in _names(manifest._config, specified_sessions):
            if (ids := self._cells.expand(name)) is not None:
                queue += [self._runners[each] for each in ids]
                continue
            manifest._queue = manifest._all_sessions = theirs
            try:
                self._originals["filter_by_name"](manifest, [name])
            except KeyError:
                self._cells.refuse_bare(name)
                raise
            finally:
                manifest._all_sessions = everything
            queue += manifest._queue
        manifest._queue = list(dict.fromkeys(queue))

    def filter_by_python_interpreter(self, manifest: Any, specified_pythons: Sequence[str]) -> None:
        """Nox would drop every cell, and be green on the sessions that are left."""
        self._honour_names(manifest)
        before = manifest._queue
        self._originals["filter_by_python_interpreter"](manifest, specified_pythons)
        kept = {*manifest._queue, *self._ids}
        manifest._queue = [each for each in before if each in kept]

    def filter_by_tags(self, manifest: Any, tags: Iterable[str]) -> None:
        self._honour_names(manifest)
        self._originals["filter_by_tags"](manifest, tags)

    def filter_by_keywords(self, manifest: Any, expression: str) -> None:
        self._honour_names(manifest)
        if self._keywords is None:
            self._originals["filter_by_keywords"](manifest, expression)
            return
        # Nox's parallel children get their options from here.
        manifest._config.keywords = self._keywords
        manifest._queue = [
            each
            for each in manifest._queue
            if keywords.matches(self._keywords, [*each.signatures, *each.tags, each.name])
        ]

    def add_dependencies(self, manifest: Any, *notified: Any) -> None:
        if notified or any(each.func.requires for each in manifest._queue):
            self._originals["add_dependencies"](manifest, *notified)
        self._settle(manifest)
        # A notified session brings the cells that it requires.
        asked = dict.fromkeys(self._asked or ())
        queued = [self._ids[each] for each in manifest._queue if each in self._ids]
        if new := [each for each in queued if each not in asked]:
            self._select(manifest, [*asked, *new], None)

    def get_direct_dependencies(self, runner: Any, sessions_by_id: Any = None) -> Iterator[Runner]:
        for name in runner.func.requires:
            with errors_end_nox():
                ids = self._cells.expand(name)
            if ids is None:
                single = copy.copy(runner)
                single.func = SimpleNamespace(requires=[name])
                yield from self._originals["get_direct_dependencies"](single, sessions_by_id)
            else:
                left_out = set(self._asked or ()) - self._staying
                yield from (self._runners[each] for each in ids if each not in left_out)

    def list_all_sessions(self, manifest: Any) -> Iterable[tuple[Runner, bool]]:
        self._settle(manifest)
        queued = set(manifest._queue)
        return ((each, each in queued) for each in manifest._all_sessions)

    def notify(self, manifest: Any, session: Any, posargs: Iterable[str] | None = None) -> Any:
        ids = self._cells.expand(session) if isinstance(session, str) else None
        if ids is None:
            return self._originals["notify"](manifest, session, posargs)
        asked = dict.fromkeys(self._asked or ())
        if not (new := [each for each in ids if each not in asked]):
            return False
        self._select(manifest, [*asked, *new], posargs)
        return True

    def execute(self, runner: Any) -> Any:
        if (cell := self._ids.get(runner)) is None:
            return self._execute_other(runner)
        if runner.global_config.install_only:
            answer = Answer("SKIPPED", "--install-only runs no cell")
        elif cell not in self._staying:
            raise _moved("the way that it queues sessions")
        else:
            queue = runner.manifest._queue
            group = () if cell in self._answered else takewhile(self._ids.__contains__, queue)
            following = [self._ids[each] for each in group]
            self._answered.update(following)
            is_last = not any(each in self._ids for each in queue)
            answer = self._cells.run(cell, following, is_last=is_last)
        status = nox_sessions.Status[answer.status]
        runner.result = nox_sessions.Result(runner, status, answer.reason, duration=answer.seconds)
        if not runner.result and runner.global_config.stop_on_first_error:
            # The cells that ran beside it are still to be reported. Nox stops after those.
            runner.global_config.stop_on_first_error = False
            runner.manifest._queue = list(takewhile(self._ids.__contains__, runner.manifest._queue))
        return runner.result

    def _execute_other(self, runner: Any) -> Any:
        self._cells.other_session_starts()
        try:
            result = self._originals["execute"](runner)
        except KeyboardInterrupt:
            self._cells.nox_stops(interrupted=True)
            raise
        if not result and runner.global_config.stop_on_first_error:
            self._cells.nox_stops(interrupted=False)
        return result

    def _honour_names(self, manifest: Any) -> None:
        """Beside -t or -k Nox ignores -s, which would run far more cells than were named."""
        names = _names(manifest._config, manifest._config.sessions or ())
        if not self._named and any(self._cells.expand(name) is not None for name in names):
            try:
                self.filter_by_name(manifest, names)
            except KeyError as error:
                raise UsageError(error.args[0], "'nox -l' lists them") from None

    def _settle(self, manifest: Any) -> None:
        if self._asked is None:
            self._select(manifest, [self._ids[r] for r in manifest._queue if r in self._ids], None)

    def _select(self, manifest: Any, ids: list[str], arguments: Iterable[str] | None) -> None:
        self._asked = ids
        if not ids:
            return
        config = manifest._config
        self._request = self._request or _request(config)
        if arguments is not None:
            self._request = replace(self._request, arguments=list(arguments))
        self._staying = set(self._cells.queued(ids, self._request))
        # A cell that an earlier selection left out may be in this one.
        queue = dict.fromkeys([*manifest._queue, *(self._runners[each] for each in ids)])
        manifest._queue = [r for r in queue if r not in self._ids or self._ids[r] in self._staying]
        # Our scheduler has taken -j. Nox's would start a process, and so a run, for each cell.
        config.parallel = 1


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
    """Nox cuts NOXSESSION at every comma, even inside an id."""
    names: list[str] = []
    was_cut = config.provenance("sessions").name == "ENVIRONMENT"
    for name in given:
        last = names[-1] if names and was_cut else ""
        if last.startswith(f"{SESSION}(") and last.count("(") > last.count(")"):
            names[-1] += f",{name}"
        else:
            names.append(name)
    return names


def _check(manifest: Any) -> None:
    for name in ("_all_sessions", "_config"):
        if not hasattr(manifest, name):
            raise _moved(f"Manifest.{name}")
    for name in _OPTIONS:
        if not hasattr(manifest._config, name):
            raise _moved(f"option {name}")


@contextmanager
def errors_end_nox() -> Iterator[None]:
    try:
        yield
    except MatrixkitError as error:
        raise SystemExit(complain(error)) from None


def name_taken() -> UsageError:
    return UsageError(
        f"the noxfile has another session named {SESSION}",
        "rename it, and call register_sessions() once",
    )


def _dispatcher(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def dispatch(*arguments: Any, **named: Any) -> Any:
        try:
            return getattr(Hooks.current, name)(*arguments, **named)
        except MatrixkitError as error:
            raise SystemExit(complain(error)) from None

    return dispatch


def _moved(what: str) -> UsageError:
    from importlib.metadata import version

    return UsageError(
        f"Nox {version('nox')} has changed {what}, which matrixkit relies on",
        "upgrade matrixkit or install nox==2026.10.20; 'matrixkit run' does not need Nox",
    )

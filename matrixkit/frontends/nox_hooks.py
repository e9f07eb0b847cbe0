"""Every use of Nox's internals. Its public API has no wildcards, and no view of a whole run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from importlib.metadata import version
from typing import Any, Protocol

from nox import manifest as nox_manifest
from nox import sessions as nox_sessions

from matrixkit.model.errors import UsageError

Runner = nox_sessions.SessionRunner
_HOOKED: dict[tuple[Any, str], list[str]] = {
    (nox_manifest.Manifest, "filter_by_name"): ["self", "specified_sessions"],
    (nox_manifest.Manifest, "filter_by_tags"): ["self", "tags"],
    (nox_manifest.Manifest, "filter_by_keywords"): ["self", "keywords"],
    (nox_manifest.Manifest, "add_session"): ["self", "session"],
    (nox_manifest.Manifest, "add_dependencies"): ["self"],
    (nox_manifest.Manifest, "list_all_sessions"): ["self"],
    (Runner, "execute"): ["self"],
}
_OPTIONS: tuple[str, ...] = (
    "parallel",
    "posargs",
    "stop_on_first_error",
    "sessions",
    "invoked_from",
    "noxfile",
)
_OPTIONS += ("list_sessions", "json", "usage", "tags", "keywords", "provenance")


@dataclass(frozen=True)
class NoxRequest:
    """What the user asked of Nox."""

    arguments: list[str]
    jobs: int | None
    stop_on_first_error: bool
    invoked_from: str
    noxfile: str
    only_listing: bool
    by_tag: bool
    by_keyword: bool


@dataclass(frozen=True)
class Answer:
    status: str
    reason: str | None = None
    seconds: float = 0.0


class Cells(Protocol):
    def expand(self, name: str) -> list[str] | None:
        """The cells that a `-s` name stands for; None if it is not one of ours."""

    def matches(self, expression: str, words: Sequence[str]) -> bool: ...

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        """Called once Nox knows what it will run. Returns the cells that stay in its queue."""

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> Answer:
        """`following` are the cells that come right after it, with no other session between."""

    def fail(self, error: UsageError) -> None: ...


class Hooks:
    """Nox may load several noxfiles in one process, so the last installed takes over."""

    current: Hooks
    _originals: dict[str, Callable[..., Any]] = {}

    def __init__(self, cells: Cells, function: Callable[..., Any]) -> None:
        self._cells = cells
        self._function = function
        self._named = False
        self._settled = False
        self._answered: set[str] = set()
        self._added: set[int] = set()

    def install(self) -> None:
        Hooks.current = self
        if self._originals:
            return
        for (owner, name), parameters in _HOOKED.items():
            method = getattr(owner, name, None)
            if method is None or list(inspect.signature(method).parameters) != parameters:
                raise _moved(f"{owner.__name__}.{name}")
        for owner, name in _HOOKED:
            self._originals[name] = getattr(owner, name)
            setattr(owner, name, _dispatcher(name, self._originals[name]))

    def add_session(self, manifest: Any, session: Runner) -> None:
        if self._cell(session) is None:
            self._originals["add_session"](manifest, session)
            return
        if not self._added:
            self._check(manifest)
        # Nox's own search for twins takes seconds at ten thousand cells.
        if id(session) not in self._added:
            self._added.add(id(session))
            manifest._all_sessions.append(session)
            manifest._queue.append(session)

    def filter_by_name(self, manifest: Any, specified_sessions: Iterable[str]) -> None:
        self._named = True
        ours = {cell: each for each in manifest._queue if (cell := self._cell(each)) is not None}
        theirs = [each for each in manifest._queue if self._cell(each) is None]
        everything, queue = manifest._all_sessions, []
        for name in specified_sessions:
            if (ids := self._cells.expand(name)) is not None:
                queue += [ours[each] for each in ids if each in ours]
                continue
            manifest._queue = manifest._all_sessions = theirs
            try:
                self._originals["filter_by_name"](manifest, [name])
            finally:
                manifest._all_sessions = everything
            queue += manifest._queue
        manifest._queue = list(dict.fromkeys(queue))

    def filter_by_tags(self, manifest: Any, tags: Iterable[str]) -> None:
        self._honour_names(manifest)
        self._originals["filter_by_tags"](manifest, tags)

    def filter_by_keywords(self, manifest: Any, keywords: str) -> None:
        self._honour_names(manifest)
        manifest._queue = [
            each
            for each in manifest._queue
            if self._cells.matches(keywords, [*each.signatures, *each.tags, each.name])
        ]

    def add_dependencies(self, manifest: Any) -> None:
        if any(each.func.requires for each in manifest._queue):
            self._originals["add_dependencies"](manifest)
        self._settle(manifest)

    def list_all_sessions(self, manifest: Any) -> Iterable[tuple[Runner, bool]]:
        self._settle(manifest)
        queued = set(manifest._queue)
        return ((each, each in queued) for each in manifest._all_sessions)

    def execute(self, runner: Any) -> nox_sessions.Result:
        if (cell := self._cell(runner)) is None:
            return self._originals["execute"](runner)  # type: ignore[no-any-return]
        following = []
        if cell not in self._answered:
            for each in runner.manifest._queue:
                if (other := self._cell(each)) is None:
                    break
                following.append(other)
            self._answered.update(following)
        is_last = not any(map(self._cell, runner.manifest._queue))
        answer = self._cells.run(cell, following, is_last=is_last)
        status = nox_sessions.Status[answer.status]
        result = nox_sessions.Result(runner, status, answer.reason, duration=answer.seconds)
        runner.result = result
        return result

    def _cell(self, runner: Any) -> str | None:
        if inspect.unwrap(runner.func) is not self._function:
            return None
        return str(runner.func.call_spec["cell"])

    def _honour_names(self, manifest: Any) -> None:
        """Beside -t or -k Nox ignores -s, which would run far more cells than were named."""
        names = manifest._config.sessions or ()
        given = manifest._config.provenance("sessions").name != "NOXFILE"
        if given and not self._named and any(self._cells.expand(n) is not None for n in names):
            try:
                self.filter_by_name(manifest, names)
            except KeyError as error:
                self._cells.fail(UsageError(error.args[0], "'nox -l' lists them"))

    def _settle(self, manifest: Any) -> None:
        if self._settled:
            return
        self._settled = True
        config = manifest._config
        ids = [cell for each in manifest._queue if (cell := self._cell(each)) is not None]
        request = NoxRequest(
            arguments=list(config.posargs),
            jobs=config.parallel,
            stop_on_first_error=config.stop_on_first_error,
            invoked_from=config.invoked_from,
            noxfile=config.noxfile,
            only_listing=bool(config.list_sessions or config.json or config.usage),
            by_tag=config.tags is not None,
            by_keyword=bool(config.keywords),
        )
        staying = {None, *self._cells.queued(ids, request)}
        manifest._queue = [each for each in manifest._queue if self._cell(each) in staying]
        if ids:
            # Our scheduler has taken -j. Nox's would start a process, and so a run, for each cell.
            config.parallel = 1

    def _check(self, manifest: Any) -> None:
        for name in ("_all_sessions", "_queue", "_config"):
            if not hasattr(manifest, name):
                self._cells.fail(_moved(f"Manifest.{name}"))
        for name in _OPTIONS:
            if not hasattr(manifest._config, name):
                self._cells.fail(_moved(f"option {name}"))


def _dispatcher(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def dispatch(*arguments: Any, **named: Any) -> Any:
        return getattr(Hooks.current, name)(*arguments, **named)

    return dispatch


def _moved(what: str) -> UsageError:
    return UsageError(
        f"Nox {version('nox')} has changed {what}, which matrixkit relies on",
        "upgrade matrixkit or install nox==2026.10.20; 'matrixkit run' does not need Nox",
    )

"""Tries the hooks on a made-up noxfile, since a name that still exists may have changed its job."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import nox
from nox import _decorators, _options, tasks
from nox.manifest import Manifest

from matrixkit.nox.cells import NoxRequest, NoxRun, SessionResult, names_cells
from matrixkit.nox.hooks import Hooks
from matrixkit.plan.patterns import SESSION, matches

_IDS = ("named/1", "named/2", "required/1", "notified/1", "unasked/1")
_NAMES = ("first", "examples(named/*)", "last")
_EXPECTED_CALLS = ["other", "named/1", "named/2", "required/1", "other", "notified/1"]
_EXPECTED_RESULTS = ["SUCCESS", "SUCCESS", "FAILED", "SKIPPED", "SUCCESS", "SUCCESS"]


class _FakeRun(NoxRun):
    """Takes the place of a run, and keeps what the hooks ask of it."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def expand(self, name: str) -> list[str] | None:
        return matches(name, _IDS) if names_cells(name) else None

    def queued(self, ids: Sequence[str], request: NoxRequest) -> list[str]:
        return list(ids)

    def with_needs(self, ids: Sequence[str]) -> list[str]:
        return list(ids)

    def run(self, cell_id: str, following: Sequence[str], *, is_last: bool) -> SessionResult:
        self.calls.append(cell_id)
        return SessionResult({"named/2": "FAILED", "required/1": "SKIPPED"}.get(cell_id, "SUCCESS"))

    def other_session_starts(self) -> None:
        self.calls.append("other")

    def nox_stops(self, *, interrupted: bool) -> None:
        pass

    def reject_bare_pattern(self, name: str) -> None:
        pass


def run() -> None:
    """Try the hooks, and raise if they do not fit this Nox. Nox is left as it was."""

    def examples(session: nox.Session, cell: str) -> None:
        session.error()

    cells = _FakeRun()
    disabled_before = logging.root.manager.disable
    logging.disable()
    try:
        # An error here means that they do not fit, and is no crash.
        Hooks(cells, examples).install(guard=nullcontext)
        results = _run_noxfile(examples)
    finally:
        Hooks.uninstall()
        logging.disable(disabled_before)
    if cells.calls != _EXPECTED_CALLS or results != _EXPECTED_RESULTS:
        raise RuntimeError(f"the hooks were asked for {cells.calls}, and Nox gave {results}")


def _run_noxfile(examples: Any) -> list[str]:
    """Take a made-up noxfile through Nox's own steps. Returns each session's status."""

    def first(session: nox.Session) -> None:
        session.notify("examples(notified/*)")

    def last(session: nox.Session) -> None:
        pass

    parametrized = nox.parametrize("cell", [nox.param(each, id=each) for each in _IDS])(examples)
    # Not by `nox.session`, which would add them to the user's sessions.
    functions = {
        SESSION: _decorators.Func(parametrized, python=False),
        "first": _decorators.Func(first, python=False),
        "last": _decorators.Func(last, python=False, requires=["examples(required/*)"]),
    }
    # The user's NOX_* variables must not reach it.
    config = _options.options.namespace(
        sessions=list(_NAMES), posargs=[], pythons=None, extra_pythons=None, parallel=None
    )
    manifest = Manifest(functions, config)
    tasks.filter_manifest(manifest, config)
    if sum(selected for _, selected in manifest.list_all_sessions()) != len(_EXPECTED_CALLS) - 1:
        raise RuntimeError("Nox queued other sessions than were named")
    return [result.status.name for result in tasks.run_manifest(manifest, config)]

"""Cells as sessions through Nox's public API alone, for a Nox that the hooks do not fit.

That API has no wildcards and no view of the queue. So each name that the user may ask for becomes
a session of that very name, and Nox's command line is read to know which cells make one run.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import nox

from matrixkit.cli.run_start import RunStart
from matrixkit.model.errors import UsageError
from matrixkit.nox.cells import NoxRequest, NoxRun, SessionResult, exit_on_error, names_cells
from matrixkit.nox.command_line import matches_keywords, nox_can_parse
from matrixkit.nox.log_filter import RepeatFilter
from matrixkit.plan import patterns
from matrixkit.plan.project import Project

_QUOTED_NAME = re.compile(rf"""(["'])({patterns.SESSION}(?:\(.*?\))?)\1""")
_NOTICE = (
    "matrixkit: warning: the internals of Nox {} are not those that matrixkit knows. Cells run "
    "all the same, but a pattern is one Nox session, not one for each cell, and requires, notify "
    "and nox.options take only patterns that are written out in the noxfile.\n"
    "  fix: upgrade matrixkit"
)


def register(project: Project, args: argparse.Namespace, start: RunStart) -> None:
    if not args.parallel_worker:
        print(_NOTICE.format(version("nox")), file=sys.stderr)
    sessions = _Sessions(project, args, start)
    sessions.repeats.install()
    # Or --python would drop these sessions, and Nox be green on those that are left.
    pythons = args.pythons or nox.options.pythons or [False]
    for name, tags in sessions.names().items():
        decorator = nox.session(
            name=name, python=pythons[0], venv_backend="none", tags=tags, default=False
        )
        decorator(sessions.function(name))


class _Sessions:
    def __init__(self, project: Project, args: argparse.Namespace, start: RunStart) -> None:
        self.repeats = RepeatFilter()
        self._start = start
        self._project = project
        self._args = args
        self._nox_run = NoxRun(project, start)
        self._has_begun = False
        # The cells that were asked for, and those of them that are still to be run.
        self._requested: set[str] = set()
        self._pending: dict[str, None] = {}
        self._results: dict[str, SessionResult] = {}

    def names(self) -> dict[str, tuple[str, ...]]:
        """The sessions to register, each with its tags."""
        args = self._args
        found: dict[str, tuple[str, ...]] = dict.fromkeys(self._names_in_noxfile(), ())
        if args.tags or args.keywords:
            ids = self._chosen_cells()
        elif args.sessions:
            # Bad patterns are refused before any session runs.
            self._chosen_cells()
            # No other cell: Nox would take `examples(3.10)` for `examples(3.1)` too.
            return found | dict.fromkeys(filter(names_cells, args.sessions), ())
        else:
            ids = list(self._project.cells)
        if ids and args.keywords and not nox_can_parse(args.keywords):
            raise UsageError(
                f"this Nox cannot read -k {args.keywords!r}", "choose the cells with -s"
            )
        for cell_id in ids:
            found[patterns.session_name(cell_id)] = self._project.cells[cell_id].settings.tags
        return found

    def function(self, name: str) -> Callable[[nox.Session], None]:
        def run_cells(session: nox.Session) -> None:
            if self._args.install_only:
                session.skip("--install-only runs no cell")
            with exit_on_error():
                results = self._run_cells(name, session)
            self.repeats.reported(session.name)
            red = [result for result in results if result.is_red]
            if red:
                session.error(f"{len(red)} of {len(results)} did not pass: {red[0].reason}")
            if all(result.status == "SKIPPED" for result in results):
                session.skip(results[0].reason if results else "no cell is selected")

        return run_cells

    def _names_in_noxfile(self) -> list[str]:
        """Find the quoted names that `requires`, `notify` and `nox.options` may use."""
        # Nox has entered the noxfile's folder.
        noxfile = Path(os.path.basename(self._args.noxfile))
        try:
            text = noxfile.read_text(encoding="utf-8", errors="replace")
        except OSError:
            return []
        return [found[2] for found in _QUOTED_NAME.finditer(text)]

    def _choice(self) -> tuple[list[str], list[str], str | None]:
        """Return the names, tags and keywords: the command line's, or else the noxfile's."""
        args = self._args
        source = args if args.sessions or args.tags or args.keywords else nox.options
        return list(source.sessions or ()), list(source.tags or ()), source.keywords

    def _chosen_cells(self) -> list[str]:
        names, tags, expression = self._choice()
        named = [each for name in names for each in self._nox_run.expand(name) or ()]
        if not tags and not expression:
            return list(dict.fromkeys(named))
        chosen = []
        for cell_id in dict.fromkeys(named or self._project.cells):
            own_tags = self._project.cells[cell_id].settings.tags
            if tags and set(tags).isdisjoint(own_tags):
                continue
            words = [patterns.session_name(cell_id), *own_tags]
            if not expression or matches_keywords(expression, words):
                chosen.append(cell_id)
        return chosen

    def _run_cells(self, name: str, session: nox.Session) -> list[SessionResult]:
        ids = patterns.matches("*" if name == patterns.SESSION else name, self._project.cells)
        if not ids or not self._requested.issuperset(ids):
            self._begin_run(name, ids, session)
        following = self._following(name)
        if self._pending:
            ids = list(dict.fromkeys([*self._nox_run.with_needs(ids), *ids]))
        for cell_id in ids:
            if cell_id in self._pending:
                del self._pending[cell_id]
                is_last = not self._pending
                others = [each for each in following if each in self._pending]
                self._results[cell_id] = self._nox_run.run(cell_id, others, is_last=is_last)
        return [self._results[each] for each in ids if each in self._results]

    def _begin_run(self, name: str, ids: list[str], session: nox.Session) -> None:
        if self._pending:
            raise UsageError(
                f"a session asks for {name} while other cells are still to run",
                "name it with -s as well",
            )
        if self._has_begun:
            self._nox_run = NoxRun(self._project, self._start)
            chosen = []
        else:
            chosen = self._chosen_cells()
        self._has_begun = True
        if not ids or not set(chosen).issuperset(ids):
            # By `requires` or `notify`.
            chosen = [*(self._nox_run.expand(name) or ()), *chosen]
        new = [each for each in dict.fromkeys(chosen) if each not in self._results]
        self._requested.update(new)
        self._nox_run.other_session_starts()
        self._pending = dict.fromkeys(self._nox_run.queued(new, self._request(session)))
        # With the cells that they need.
        self._requested.update(self._pending)

    def _following(self, name: str) -> list[str]:
        """The pending cells that can start now, as no session of the user's comes before them."""
        names, tags, expression = self._choice()
        if tags or expression:
            return list(self._pending)
        later = names[names.index(name) :] if name in names else [name]
        adjacent = takewhile(names_cells, later)
        ids = {each for other in adjacent for each in self._nox_run.expand(other) or ()}
        return [each for each in self._pending if each in ids]

    def _request(self, session: nox.Session) -> NoxRequest:
        args = self._args
        jobs = str(args.parallel or getattr(nox.options, "parallel", None))
        return NoxRequest(
            arguments=list(session.posargs),
            jobs=int(jobs) if jobs.isdigit() else None,
            stop_on_first_error=bool(args.stop_on_first_error or nox.options.stop_on_first_error),
            invoked_from=session.invoked_from,
            noxfile=os.path.join(session.invoked_from, args.noxfile),
            runs_nothing=False,
            tags=self._choice()[1],
        )

"""Registers the cells with Nox: through its internals where they fit, else its public API."""

from __future__ import annotations

import os
from pathlib import Path

import nox

from matrixkit.frontends.nox_cells import Cells, errors_end_nox
from matrixkit.plan.patterns import SESSION
from matrixkit.plan.project import Project, load_project


def register(config: str | os.PathLike[str] | None) -> None:
    with errors_end_nox():
        project = load_project(None if config is None else Path(config))
        if _hooks_work():
            _register_with_hooks(project)
        else:
            from matrixkit.frontends import nox_fallback

            nox_fallback.register(project)


def _hooks_work() -> bool:
    # A release of Nox may have changed anything, even the names of its modules.
    try:
        from matrixkit.frontends import nox_self_test

        nox_self_test.run()
    except (Exception, SystemExit):
        return False
    return True


def _register_with_hooks(project: Project) -> None:
    from matrixkit.frontends.nox_hooks import Hooks, refuse_taken_name

    def examples(session: nox.Session, cell: str) -> None:
        session.error("matrixkit's hooks did not take over this session; use 'matrixkit run'")

    refuse_taken_name()
    Hooks(Cells(project), examples).install()
    cells = [nox.param(c.id, id=c.id, tags=c.settings.tags) for c in project.cells.values()]
    parametrized = nox.parametrize("cell", cells)(examples)
    nox.session(name=SESSION, python=False, default=False)(parametrized)

"""Registers the cells with Nox: through its internals where they fit, else its public API."""

from __future__ import annotations

import atexit
import os
from contextlib import nullcontext
from pathlib import Path

import nox

from matrixkit.cli import debug_log
from matrixkit.cli.crash import crashes
from matrixkit.cli.run_start import RunStart
from matrixkit.model.errors import MatrixkitError
from matrixkit.nox import shared_outputs
from matrixkit.nox.cells import NoxRun, exit_on_error, names_cells, report_crashes
from matrixkit.nox.command_line import read_command_line
from matrixkit.plan.patterns import SESSION
from matrixkit.plan.project import Project, load_project


def register(config: str | os.PathLike[str] | None) -> None:
    crashes.config = None if config is None else Path(config).absolute()
    crashes.watch_threads()
    debug_log.configure(verbose=False)
    atexit.register(report_crashes)
    args = read_command_line()
    # Nox has left the folder in which it was started, and only a shell's PWD still names that.
    invoked_from = Path(os.environ.get("PWD", ".") if os.path.dirname(args.noxfile) else ".")
    start = RunStart(args.posargs, invoked_from, config)
    asks_for_cells = any(map(names_cells, args.sessions or ())) and not args.runs_nothing
    with exit_on_error(), start if asks_for_cells else nullcontext():
        if args.parallel_worker:
            shared_outputs.take_from_parent()
        try:
            project = load_project(None if config is None else Path(config))
        except MatrixkitError:
            # Without -s, the noxfile or a tag may have chosen cells.
            with nullcontext() if args.sessions or args.runs_nothing else start:
                raise
        if not args.parallel_worker and not args.runs_nothing:
            shared_outputs.share_with_workers()
        if _hooks_work():
            _register_with_hooks(project, NoxRun(project, start))
        else:
            from matrixkit.nox import fallback

            fallback.register(project, args, start)


def _hooks_work() -> bool:
    # A release of Nox may have changed anything, even the names of its modules.
    try:
        from matrixkit.nox import self_test

        self_test.run()
    except (Exception, SystemExit):
        return False
    return True


def _register_with_hooks(project: Project, run: NoxRun) -> None:
    from matrixkit.nox.hooks import Hooks, refuse_taken_name

    def examples(session: nox.Session, cell: str) -> None:
        session.error("matrixkit's hooks did not take over this session; use 'matrixkit run'")

    refuse_taken_name()
    hooks = Hooks(run, examples)
    hooks.install()
    hooks.repeats.install()
    cells = [nox.param(c.id, id=c.id, tags=c.settings.tags) for c in project.cells.values()]
    parametrized = nox.parametrize("cell", cells)(examples)
    nox.session(name=SESSION, python=False, default=False)(parametrized)

"""`matrixkit repro`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.cli import arguments, recorded
from matrixkit.cli.messages import program
from matrixkit.model.errors import UsageError
from matrixkit.report.invocation import Invocation

if TYPE_CHECKING:
    from matrixkit.cli.console_run import ConsoleRun
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State


def add_options(parser: ArgumentParser) -> None:
    recorded.add_cell(parser)
    add = parser.add_argument
    arguments.add_set_option(parser, "alter one setting")
    add("--fresh", action="store_true", help="build each snapshot anew")
    add("--output", metavar="DIR", help="write the record here, not in .matrixkit/runs")
    arguments.add_shell_options(parser)


def repro(args: Namespace) -> int:
    from matrixkit.explain.installer_logs import refused_pins
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State

    occasion = recorded.occasion(args)
    restorer, state = (
        Restorer(recorded.project_context(args, occasion), occasion),
        State.of(occasion),
    )
    while True:
        console_run = _run_again(args, restorer, state)
        record = console_run.finish()
        # As when one step installs a version, and a later one replaces it.
        refused = refused_pins(record) & state.pinnable_packages.keys()
        if not refused or console_run.run.was_interrupted or console_run.shell_status is not None:
            break
        console_run.give_up_control()
        print(f"again, leaving {', '.join(sorted(refused))} to set-up", file=sys.stderr)
        kept = {name: each for name, each in state.packages.items() if name not in refused}
        state = replace(state, packages=kept)
    config = ("--config", args.config) if args.config else ()
    words = (*program("matrixkit"), "repro", *config, "--from", args.from_run or occasion.run_id)
    return console_run.summarise(Invocation(words), Path.cwd())


def _run_again(args: Namespace, restorer: Restorer, state: State) -> ConsoleRun:
    from matrixkit.cli.console_run import ConsoleRun
    from matrixkit.explain.repro import compared_with_record, prepare_repro

    project, occasion = restorer.project, restorer.original
    output = Path(args.output).resolve() if args.output else None
    if output == occasion.record.folder.resolve():
        raise UsageError("--output names the record that is to be repeated", "name another folder")
    selection, options = prepare_repro(project, occasion, restorer.restore(state), args.assignments)
    options = replace(options, fresh=args.fresh or options.fresh, output=output, shell=args.shell)
    console_run = ConsoleRun(project, selection, options)
    console_run.execute([occasion.cell.id])
    result = console_run.run.results.get(occasion.cell.id)
    if result and console_run.shell_status is None:
        for note in compared_with_record(occasion, result.outcome, console_run.run.folder):
            console_run.run.note(note)
    return console_run

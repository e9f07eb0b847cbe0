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
    from matrixkit.cli.attended import AttendedRun
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State


def add_options(parser: ArgumentParser) -> None:
    recorded.add_cell(parser)
    add = parser.add_argument
    arguments.add_set_option(parser, "alter one setting")
    add("--fresh", action="store_true", help="build each snapshot anew")
    add("--output", metavar="DIR", help="write the record here, not in .matrixkit/runs")
    arguments.add_shell_options(parser)


def repro(given: Namespace) -> int:
    from matrixkit.explain.installs import refused_pins
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State

    occasion = recorded.occasion(given)
    restorer, state = (
        Restorer(recorded.project_context(given, occasion), occasion),
        State.of(occasion),
    )
    while True:
        attended = _run_again(given, restorer, state)
        record = attended.finish()
        # As when one step installs a version, and a later one replaces it.
        refused = refused_pins(record) & state.held_packages.keys()
        if not refused or attended.run.was_interrupted or attended.shell_status is not None:
            break
        attended.give_up_control()
        print(f"again, leaving {', '.join(sorted(refused))} to set-up", file=sys.stderr)
        kept = {name: each for name, each in state.packages.items() if name not in refused}
        state = replace(state, packages=kept)
    config = ("--config", given.config) if given.config else ()
    words = (*program("matrixkit"), "repro", *config, "--from", given.from_run or occasion.run_id)
    return attended.summarise(Invocation(words), Path.cwd())


def _run_again(given: Namespace, restorer: Restorer, state: State) -> AttendedRun:
    from matrixkit.cli.attended import AttendedRun
    from matrixkit.explain.repro import compared_with_record, prepare_repro

    project, occasion = restorer.project, restorer.occasion
    output = Path(given.output).resolve() if given.output else None
    if output == occasion.record.folder.resolve():
        raise UsageError("--output names the record that is to be repeated", "name another folder")
    selection, options = prepare_repro(
        project, occasion, restorer.restore(state), given.assignments
    )
    options = replace(options, fresh=given.fresh or options.fresh, output=output, shell=given.shell)
    attended = AttendedRun(project, selection, options)
    attended.execute([occasion.cell.id])
    result = attended.run.results.get(occasion.cell.id)
    if result and attended.shell_status is None:
        for note in compared_with_record(occasion, result.outcome, attended.run.folder):
            attended.run.note(note)
    return attended

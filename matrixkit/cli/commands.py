"""What each command does. Each imports what it needs, so that none pays for another's."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.messages import program
from matrixkit.cli.runs import Runs
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import one_line
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select
from matrixkit.report.invocation import Invocation


def list_cells(given: Namespace) -> int:
    from matrixkit.report import data

    project = load_project(given.config)
    selection = select(project, arguments.criteria(given, project, Path.cwd()))
    chosen = {cell.id: cell for cell in selection.cells}
    shown = {**project.cells, **chosen} if given.why else chosen
    if selection.empty_because:
        print(f"no cell is selected: {selection.empty_because}", file=sys.stderr)
    if given.json:
        why = {i: {"selected": i in chosen, "why": selection.reasons[i]} for i in shown}
        print(
            data.as_json(
                [data.of_cell(c) | (why[i] if given.why else {}) for i, c in shown.items()]
            )
        )
        return ExitCode.GREEN
    for cell in shown.values():
        skip = cell.settings.skip
        remark = f"skip: {skip}" if skip else f"fails: {cell.defect}" if cell.defect else None
        if given.why:
            mark = "selected" if cell.id in chosen else "left out"
            print(f"{mark}  {cell.id}  ({one_line(selection.reasons[cell.id])})")
        else:
            # In a pipe, ids alone are easier to work with.
            print(f"{cell.id}  ({one_line(remark)})" if remark and sys.stdout.isatty() else cell.id)
    return ExitCode.GREEN


def run(given: Namespace) -> int:
    from matrixkit.cli.attended import AttendedRun

    project = load_project(given.config)
    selection = select(project, arguments.criteria(given, project, Path.cwd()))
    attended = AttendedRun(project.context, selection, arguments.run_options(given, Path.cwd()))
    attended.execute([cell.id for cell in selection.cells])
    return attended.summarise(_invocation(given), Path.cwd())


def report(given: Namespace) -> int:
    from matrixkit.report import closing, formats

    runs = Runs(Path.cwd(), given.config)
    record = runs.read(given.runs, given.against, repros=True, runner=given.runner)
    if given.format == "text":
        closing.conclude(record, _invocation(given), Path.cwd())
    else:
        formats.write(given.format, record, _invocation(given))
        if record.outdated:
            print(f"matrixkit: warning: {one_line(record.outdated, 700)}", file=sys.stderr)
    return record.verdict


def clean(given: Namespace) -> int:
    from matrixkit.run.clean import clean

    def note(text: str) -> None:
        print(text, file=sys.stderr)

    project = load_project(given.config)
    found = False
    for thing in clean(project, note, everything=given.all, dry_run=given.dry_run):
        found = True
        print(f"{'would remove' if given.dry_run else 'removed'} {thing}")
    if not found:
        print("nothing to remove")
    return ExitCode.GREEN


def _invocation(given: Namespace) -> Invocation:
    config = ("--config", given.config) if given.config else ()
    return Invocation((*program("matrixkit"), "run", *config))

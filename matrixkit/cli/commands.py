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


def list_cells(args: Namespace) -> int:
    from matrixkit.report import data

    project = load_project(args.config)
    selection = select(project, arguments.criteria(args, project, Path.cwd()))
    chosen = {cell.id: cell for cell in selection.cells}
    shown = {**project.cells, **chosen} if args.why else chosen
    if selection.empty_because:
        print(f"no cell is selected: {selection.empty_because}", file=sys.stderr)
    if args.json:
        why = {i: {"selected": i in chosen, "why": selection.reasons[i]} for i in shown}
        print(
            data.as_json([data.of_cell(c) | (why[i] if args.why else {}) for i, c in shown.items()])
        )
        return ExitCode.GREEN
    for cell in shown.values():
        skip = cell.settings.skip
        remark = f"skip: {skip}" if skip else f"fails: {cell.defect}" if cell.defect else None
        if args.why:
            mark = "selected" if cell.id in chosen else "left out"
            print(f"{mark}  {cell.id}  ({one_line(selection.reasons[cell.id])})")
        else:
            # In a pipe, ids alone are easier to work with.
            print(f"{cell.id}  ({one_line(remark)})" if remark and sys.stdout.isatty() else cell.id)
    return ExitCode.GREEN


def run(args: Namespace) -> int:
    from matrixkit.cli.console_run import ConsoleRun

    project = load_project(args.config)
    selection = select(project, arguments.criteria(args, project, Path.cwd()))
    console_run = ConsoleRun(project.context, selection, arguments.run_options(args, Path.cwd()))
    console_run.execute([cell.id for cell in selection.cells])
    return console_run.summarise(_invocation(args), Path.cwd())


def report(args: Namespace) -> int:
    from matrixkit.report import formats, text

    runs = Runs(Path.cwd(), args.config)
    record = runs.read(args.runs, args.against, repros=True, runner=args.runner)
    if args.format == "text":
        text.print_final_summary(record, _invocation(args), Path.cwd())
    else:
        formats.write(args.format, record, _invocation(args))
        if record.outdated:
            print(f"matrixkit: warning: {one_line(record.outdated, 700)}", file=sys.stderr)
    return record.verdict


def clean(args: Namespace) -> int:
    from matrixkit.run.clean import clean

    def note(text: str) -> None:
        print(text, file=sys.stderr)

    project = load_project(args.config)
    found = False
    for thing in clean(project, note, everything=args.all, dry_run=args.dry_run):
        found = True
        print(f"{'would remove' if args.dry_run else 'removed'} {thing}")
    if not found:
        print("nothing to remove")
    return ExitCode.GREEN


def _invocation(args: Namespace) -> Invocation:
    config = ("--config", args.config) if args.config else ()
    return Invocation((*program("matrixkit"), "run", *config))

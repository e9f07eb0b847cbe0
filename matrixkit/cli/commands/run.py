"""`matrixkit run` and `report`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.process import print_warning, program
from matrixkit.cli.runs import Runs
from matrixkit.model.text import one_line
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select
from matrixkit.report.invocation import Invocation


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
            print_warning(one_line(record.outdated, 700))
    return record.verdict


def _invocation(args: Namespace) -> Invocation:
    config = ("--config", args.config) if args.config else ()
    return Invocation((*program("matrixkit"), "run", *config))

"""What each command does. Each imports what it needs, so that none pays for another's."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from matrixkit.frontends import arguments
from matrixkit.frontends.messages import program
from matrixkit.model.errors import ExitCode
from matrixkit.plan.project import config_path, load_project
from matrixkit.plan.selection import select
from matrixkit.report.invocation import Invocation
from matrixkit.source.listing import STATE_FOLDER


def list_cells(given: Namespace) -> int:
    from matrixkit.report import data

    cells = select(load_project(given.config), arguments.criteria(given)).cells
    if given.json:
        _print_json([data.of_cell(cell) for cell in cells])
        return ExitCode.GREEN
    for cell in cells:
        skip = cell.settings.skip
        remark = f"skip: {skip}" if skip else f"fails: {cell.defect}" if cell.defect else None
        # In a pipe, ids alone are easier to work with.
        print(f"{cell.id}  ({remark})" if remark and sys.stdout.isatty() else cell.id)
    return ExitCode.GREEN


def run(given: Namespace) -> int:
    from matrixkit.frontends.attended import AttendedRun

    project = load_project(given.config)
    selection = select(project, arguments.criteria(given))
    attended = AttendedRun(project, selection, arguments.run_options(given, Path.cwd()))
    attended.execute([cell.id for cell in selection.cells])
    return attended.summarise(_invocation(given), Path.cwd())


def report(given: Namespace) -> int:
    from matrixkit.record.record import read_record
    from matrixkit.record.store import RunStore
    from matrixkit.report import data, text
    from matrixkit.report.terminal import show

    if given.run and Path(given.run).is_dir():
        folder = Path(given.run).resolve()
    else:
        store = RunStore(config_path(given.config).parent / STATE_FOLDER)
        store.touch(folder := store.find(given.run))
    record = read_record(folder)
    if given.format == "json":
        _print_json(data.of_record(record))
    else:
        show(text.summary(record, _invocation(given), Path.cwd()))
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


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))

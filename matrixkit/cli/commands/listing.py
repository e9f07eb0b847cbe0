"""`matrixkit list` and `schema`. Their start-up time counts, so they import little."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.config_warnings import print_warnings
from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import one_line
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select


def list_cells(args: Namespace) -> int:
    project = load_project(args.config)
    print_warnings(project)
    selection = select(project, arguments.criteria(args, project, Path.cwd()))
    chosen = {cell.id: cell for cell in selection.cells}
    shown = {**project.cells, **chosen} if args.why else chosen
    if selection.empty_because:
        print(f"no cell is selected: {selection.empty_because}", file=sys.stderr)
    if args.json:
        from matrixkit.report import data

        entries = {cell_id: data.of_cell(cell) for cell_id, cell in shown.items()}
        if args.why:
            for cell_id, entry in entries.items():
                entry.update(selected=cell_id in chosen, why=selection.reasons[cell_id])
        print(data.as_json(list(entries.values())))
    elif args.why:
        for cell_id in shown:
            mark = "selected" if cell_id in chosen else "left out"
            print(f"{mark}  {cell_id}  ({one_line(selection.reasons[cell_id])})")
    else:
        for cell in shown.values():
            remark = _remark(cell)
            # In a pipe, ids alone are easier to work with.
            print(f"{cell.id}  ({one_line(remark)})" if remark and sys.stdout.isatty() else cell.id)
    return ExitCode.GREEN


def _remark(cell: Cell) -> str | None:
    if cell.settings.skip:
        return f"skip: {cell.settings.skip}"
    return f"fails: {cell.defect}" if cell.defect else None


def print_schema(_: Namespace) -> int:
    from matrixkit.config.schema import schema

    print(json.dumps(schema(), indent=1))
    return ExitCode.GREEN

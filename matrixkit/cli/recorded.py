"""The recorded cell that `repro`, `why` and `blame` start from."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.cli.runs import Runs
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import ProjectContext, config_path, load_project

if TYPE_CHECKING:
    from matrixkit.explain.recorded_cell import RecordedCell


def add_cell(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a cell's id")
    parser.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN",
        help="by default, the latest run that has the cell",
    )


def occasion(args: Namespace) -> RecordedCell:
    from matrixkit.explain.recorded_cell import find_recorded_cell

    folders = Runs(Path.cwd(), args.config).each(args.from_run)
    return find_recorded_cell(args.cell, folders, args.from_run or "this project's history")


def project_context(args: Namespace, found: RecordedCell) -> ProjectContext:
    """Today's config gives only this machine's own devices, and may be broken or gone."""
    pools = found.record.plan.pools
    with suppress(UsageError):
        project = load_project(args.config).context
        return replace(project, pools={**pools, **project.pools})
    with suppress(UsageError):
        return ProjectContext(config_path(args.config).parent, pools)
    return ProjectContext(Path.cwd(), pools)

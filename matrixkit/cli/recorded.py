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
    from matrixkit.explain.occasion import Occasion


def add_cell(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a cell's id")
    parser.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN",
        help="by default, the latest run that has the cell",
    )


def occasion(given: Namespace) -> Occasion:
    from matrixkit.explain.occasion import find_occasion

    folders = Runs(Path.cwd(), given.config).each(given.from_run)
    return find_occasion(given.cell, folders, given.from_run or "this project's history")


def project_context(given: Namespace, found: Occasion) -> ProjectContext:
    """Today's config gives only this machine's own devices, and may be broken or gone."""
    pools = found.record.plan.pools
    with suppress(UsageError):
        project = load_project(given.config).context
        return replace(project, pools={**pools, **project.pools})
    with suppress(UsageError):
        return ProjectContext(config_path(given.config).parent, pools)
    return ProjectContext(Path.cwd(), pools)

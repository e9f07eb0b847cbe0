"""The options of `matrixkit run`, which are also what Nox takes after `--`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import NoReturn

from matrixkit.model.errors import UsageError
from matrixkit.plan.selection import Criteria
from matrixkit.run.options import RunOptions


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see '{self.prog} --help'")


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="a cell's id, a prefix such as a suite's name, or wildcards (* crosses /)",
    )
    parser.add_argument("--runtime", metavar="NAME", help="run every cell on this runtime")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help="apply one more setting, such as timeout=2h or env.SEED=1",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_selection_options(parser)
    add = parser.add_argument
    add("-j", "--jobs", type=_count, metavar="N", help="run at most N cells at once")
    add("-x", "--fail-fast", action="store_true", help="stop all cells at the first red one")
    add("--fresh", action="store_true", help="build each snapshot anew, once")
    add(
        "--require-hardware",
        action="store_true",
        help="as with CI set: missing hardware is an error, and only a list's first runtime counts",
    )
    add(
        "--clear-cache",
        action="append",
        default=[],
        metavar="NAME",
        help="empty this one of the caches first",
    )
    add("--output", metavar="DIR", help="write the record here, not in .matrixkit/runs")


def criteria(given: argparse.Namespace) -> Criteria:
    return Criteria(tuple(given.patterns), given.runtime, tuple(given.assignments))


def run_options(given: argparse.Namespace, here: Path) -> RunOptions:
    return RunOptions(
        max_parallel=given.jobs,
        fail_fast=given.fail_fast,
        fresh=given.fresh,
        require_hardware=given.require_hardware,
        clear_caches=tuple(given.clear_cache),
        output=(here / given.output).resolve() if given.output else None,
    )


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)

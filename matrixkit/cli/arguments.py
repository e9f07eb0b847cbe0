"""The options of `matrixkit run`, which are also what Nox takes after `--`."""

from __future__ import annotations

import argparse
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from matrixkit.model.errors import UsageError
from matrixkit.model.result import Status
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Criteria
from matrixkit.run.options import RunOptions, ShellMode

if TYPE_CHECKING:
    from matrixkit.record.record import Record

_log = logging.getLogger(__name__)
VERBOSE = ("-v", "--verbose")


class Parser(argparse.ArgumentParser):
    # What `add_subparsers` returned, for which argparse has no public name.
    chooser: Any = None

    def add_subparsers(self, **options: Any) -> Any:
        self.chooser = super().add_subparsers(**options)
        return self.chooser

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see '{self.prog} --help'")


def add_verbose_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *VERBOSE,
        action="store_true",
        # Or the default of `ci github` would undo `ci -v`.
        default=argparse.SUPPRESS,
        help="write a debug log: in the run's record, or else to standard error",
    )


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="a cell's id, a prefix such as a suite's name, or wildcards (* crosses /)",
    )
    add = parser.add_argument
    add(
        "--tag",
        action="append",
        default=[],
        dest="tags",
        metavar="EXPR",
        help="only cells whose tags fit, as in 'gpu and not slow'",
    )
    add("--runner", metavar="LABEL", help="only cells with this runner; 'none' for those without")
    add("--changed", metavar="REF", help="only cells that changes since the merge base can affect")
    add(
        "--failed",
        action="store_true",
        help="only cells whose own latest result is red, or that gave none",
    )
    add("--from", dest="from_run", metavar="RUN", help="for --failed: go by this run alone")
    add("--shard", type=_shard, metavar="K/N", help="only the Kth of N even parts")
    add("--timings", metavar="RUN", help="make the shards even by this run's durations")
    parser.add_argument("--runtime", metavar="NAME", help="run every cell on this runtime")
    add_set_option(parser, "apply one more setting, such as timeout=2h or env.SEED=1")


def add_set_option(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--set", action="append", default=[], dest="assignments", metavar="KEY=VALUE", help=summary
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
    add_shell_options(parser)


def add_shell_options(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    for mode, summary in (
        (ShellMode.INSTEAD, "open a shell in the one cell, in place of its script"),
        (ShellMode.ON_FAILURE, "if the one cell fails, open a shell in what it left"),
    ):
        either.add_argument(
            mode.value, action="store_const", const=mode, dest="shell", help=summary
        )


def add_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="a run id, a record folder or a folder of shards; by default, the latest run",
    )
    parser.add_argument("--against", metavar="RUN", help="take new, still and fixed from this run")


def add_runner(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runner", metavar="LABEL", help="only this runner's cells: the others were not to run"
    )


def criteria(args: argparse.Namespace, project: Project, here: Path) -> Criteria:
    if args.from_run is not None and not args.failed:
        raise UsageError("--from goes with --failed", "add --failed")
    if args.timings is not None and not args.shard:
        raise UsageError("--timings goes with --shard", "add --shard K/N")

    _log.debug("%s has %d cells", project.root / project.config_name, len(project.cells))
    failed = timings = None
    if args.failed or args.timings is not None:
        # Imported here, so that listing does not pay for records.
        from matrixkit.cli.runs import Runs

        runs = Runs(here, project.root / project.config_name)
        if args.from_run is not None:
            failed = _not_passed(runs.read([args.from_run]))
        elif args.failed:
            failed = runs.failed()
        if args.timings is not None:
            timings = runs.read([args.timings]).timings
    return Criteria(
        patterns=tuple(args.patterns),
        tags=tuple(args.tags),
        runner=args.runner,
        changed=None if args.changed is None else _changed(project, args.changed),
        failed=failed,
        shard=args.shard,
        timings=timings,
        runtime=args.runtime,
        assignments=tuple(args.assignments),
    )


def _changed(project: Project, ref: str) -> list[str]:
    from matrixkit.source.differences import changed_since

    return changed_since(project.source, ref)


def _not_passed(record: Record) -> set[str]:
    return {r.id for _, r in record.rows if not r.status.is_pass and r.status is not Status.SKIPPED}


def run_options(args: argparse.Namespace, here: Path) -> RunOptions:
    return RunOptions(
        max_parallel=args.jobs,
        fail_fast=args.fail_fast,
        fresh=args.fresh,
        require_hardware=args.require_hardware,
        clear_caches=tuple(args.clear_cache),
        output=(here / args.output).resolve() if args.output else None,
        shell=args.shell,
    )


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/4")
    return int(parts[1]), int(parts[2])

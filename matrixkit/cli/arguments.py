"""The options of `matrixkit run`, which are also what Nox takes after `--`."""

from __future__ import annotations

import argparse
import logging
import os
import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from matrixkit.config.document import Scalar
from matrixkit.config.values import time_limit
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Criteria
from matrixkit.run.options import BlameRequest, RunOptions, ShellMode

_log = logging.getLogger(__name__)
VERBOSE = ("-v", "--verbose")
QUIET = ("-q", "--quiet")
_BLAME_TIMEOUT = "1h"


class Default(str):
    """An option's value, where it matters that the user did not give it."""


class DefaultNumber(int):
    """As `Default`, for a number."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands: dict[str, Parser] = {}

    @cached_property
    def subparsers(self) -> Any:
        return self.add_subparsers(metavar="COMMAND", title="commands")

    def add_command(
        self, name: str, function: str, summary: str, *, takes_config: bool = True
    ) -> Parser:
        """Add a subcommand. `function` is `module.name` within `cli.commands`."""
        self.commands[name] = command = self.subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        command.set_defaults(function=function, config=None)
        if takes_config:
            summary = "by default, the nearest matrixkit.yaml"
            command.add_argument("--config", metavar="FILE", help=summary)
        return self.commands[name]

    def add_flag(self, name: str, summary: str) -> None:
        self.add_argument(name, action="store_true", help=summary)

    def all_commands(self, name: str = "") -> dict[str, Parser]:
        """Return this parser and all below it, by the words that follow `matrixkit`."""
        found = {name: self}
        for word, command in self.commands.items():
            found |= command.all_commands(f"{name} {word}".strip())
        return found

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see '{self.prog} --help'")


def add_verbose_option(parser: Parser) -> None:
    summary = "write a debug log, in the record or to standard error; a run prints every log"
    # With a default, the parser of `ci github` would undo `ci -v`.
    parser.add_argument(*VERBOSE, action="store_true", default=argparse.SUPPRESS, help=summary)


def add_quiet_option(parser: Parser) -> None:
    summary = "leave out progress and remarks; of a run, print only what is red and the verdict"
    parser.add_argument(*QUIET, action="store_true", default=argparse.SUPPRESS, help=summary)


def split_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split at the first `--`: into the words for matrixkit, and those for the cells."""
    at = words.index("--") if "--" in words else len(words)
    return list(words[:at]), list(words[at + 1 :])


def parse_run(parser: Parser, words: Sequence[str], separator: str = "--") -> argparse.Namespace:
    """Parse the words of a run. `separator` is what the user writes before a cell's arguments."""
    own, arguments = split_arguments(words)
    args, unknown = parser.parse_known_intermixed_args(own)
    if unknown:
        example = shlex.join(own[own.index(unknown[0]) :] if unknown[0] in own else unknown)
        raise UsageError(
            f"unrecognized arguments: {' '.join(unknown)}",
            f"see '{parser.prog} --help'; to pass them to the cell, write {separator} {example}",
        )
    args.arguments = arguments
    return args


def add_selection_options(parser: Parser) -> None:
    add = parser.add_argument
    summary = "a cell's id, a prefix such as a suite's name, or wildcards (* crosses /)"
    add("patterns", nargs="*", metavar="PATTERN", help=summary)
    summary = "only cells whose tags fit, as in 'gpu and not slow'"
    add("--tag", action="append", default=[], dest="tags", metavar="EXPR", help=summary)
    add("--runner", metavar="LABEL", help="only cells with this runner; 'none' for those without")
    add("--changed", metavar="REF", help="only cells that changes since the merge base can affect")
    parser.add_flag("--failed", "only cells whose own latest result is red, or that gave none")
    add("--from", dest="from_run", metavar="RUN", help="for --failed: go by this run alone")
    add("--shard", type=_shard, metavar="K/N", help="only the Kth of N even parts")
    summary = "make the shards even by this run's durations, or a JSON file of ids and seconds"
    add("--timings", metavar="RUN", help=summary)
    add("--runtime", metavar="NAME", help="run every cell on this runtime")
    add_set_option(parser, "apply one more setting, such as timeout=2h or env.SEED=1")


def add_set_option(parser: Parser, summary: str) -> None:
    parser.add_argument(
        "--set", action="append", default=[], dest="assignments", metavar="KEY=VALUE", help=summary
    )


def add_run_options(parser: Parser) -> None:
    add_selection_options(parser)
    add = parser.add_argument
    add_jobs_option(parser)
    add("-x", "--fail-fast", action="store_true", help="stop all cells at the first red one")
    add_fresh_options(parser)
    summary = "as with CI set: missing hardware is an error, and only a list's first runtime counts"
    parser.add_flag("--require-hardware", summary)
    summary = "empty this one of the caches first; 'downloads' is that of pip and uv"
    add("--clear-cache", action="append", default=[], metavar="NAME", help=summary)
    summary = "afterwards, find the culprits of up to N distinct new failures"
    add("--blame", type=_count_or_zero, metavar="N", help=summary)
    summary = f"for --blame: the time for all searches together ({_BLAME_TIMEOUT})"
    add("--blame-timeout", metavar="DURATION", help=summary)
    summary = "for --blame: where the earlier results are, if not in this project's history"
    add("--against", metavar="RUN", help=summary)
    add_output_and_shell_options(parser)


def add_jobs_option(parser: Parser) -> None:
    parser.add_argument("-j", "--jobs", type=count, metavar="N", help="run at most N cells at once")


def add_fresh_options(parser: Parser) -> None:
    parser.add_flag("--fresh", "build each snapshot anew, once")
    summary = "as --fresh, but a run takes what 'prepare --push' built with the same ID"
    parser.add_argument("--fresh-once", type=_fresh_id, metavar="ID", help=summary)


def add_output_and_shell_options(parser: Parser) -> None:
    summary = "write the record here, not in .matrixkit/runs"
    parser.add_argument("--output", metavar="DIR", help=summary)
    add = parser.add_mutually_exclusive_group().add_argument
    for mode, summary in (
        (ShellMode.INSTEAD, "open a shell in the one cell, in place of its script"),
        (ShellMode.ON_FAILURE, "if the one cell fails, open a shell in what it left"),
    ):
        add(mode.value, action="store_const", const=mode, dest="shell", help=summary)


def criteria(
    args: argparse.Namespace, project: Project, here: Path, *, plans_shards: bool = False
) -> Criteria:
    """Turn the selection options into criteria, reading the runs and commits that they name.

    A command that `plans_shards` itself takes `--timings` without `--shard`.
    """
    if args.from_run is not None and not args.failed:
        raise UsageError("--from goes with --failed", "add --failed")
    if args.timings is not None and not (args.shard or plans_shards):
        raise UsageError("--timings goes with --shard", "add --shard K/N")

    _log.debug("%s has %d cells", project.root / project.config_name, len(project.cells))
    failed = timings = changed = None
    red_before: set[str] = set()
    # These imports are late, so that listing does not pay for them.
    if args.failed or args.timings is not None:
        from matrixkit.cli.runs import Runs
        from matrixkit.record.timings import read_timings

        runs = Runs(here, project.root / project.config_name)
        if args.failed:
            failed = runs.failed(args.from_run)
        if args.timings is not None and os.path.isfile(here / args.timings):
            timings = read_timings(here / args.timings)
        elif args.timings is not None:
            timed = runs.read([args.timings])
            timings = timed.timings
            red_before = {result.id for result in timed.all_results if result.status.is_red}
    if getattr(args, "against", None) is not None:
        from matrixkit.cli.runs import Runs

        # So that a mistake in it is found before the run, and not after.
        Runs(here, project.root / project.config_name).newest_first(args.against)
    if args.changed is not None:
        from matrixkit.source.differences import changed_since

        changed = changed_since(project.source, args.changed)
    return Criteria(
        patterns=tuple(args.patterns),
        tags=tuple(args.tags),
        runner=args.runner,
        changed=changed,
        changed_ref=args.changed,
        failed=failed,
        shard=args.shard,
        timings=timings,
        red_before=red_before,
        runtime=args.runtime,
        assignments=tuple(args.assignments),
        arguments=tuple(getattr(args, "arguments", ())),
    )


def run_options(args: argparse.Namespace, here: Path) -> RunOptions:
    return RunOptions(
        max_parallel=args.jobs,
        fail_fast=args.fail_fast,
        fresh=args.fresh or bool(args.fresh_once),
        fresh_id=args.fresh_once or "",
        require_hardware=args.require_hardware,
        clear_caches=tuple(args.clear_cache),
        output=(here / args.output).resolve() if args.output else None,
        blame=_blame_request(args),
        shell=args.shell,
    )


def _blame_request(args: argparse.Namespace) -> BlameRequest | None:
    for option, value in (("--blame-timeout", args.blame_timeout), ("--against", args.against)):
        if value is not None and args.blame is None:
            raise UsageError(f"{option} goes with --blame", "add --blame N")
    if not args.blame:
        return None
    if args.arguments or args.shell:
        raise UsageError(
            "--blame compares a run with the cells' history, so it takes no shell or arguments",
            "leave one of them out",
        )
    seconds = time_limit(Scalar("--blame-timeout", args.blame_timeout or _BLAME_TIMEOUT))
    return BlameRequest(args.blame, seconds, args.against)


def _fresh_id(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", text, re.ASCII):
        problem = (
            f"{text!r} is not an id of letters, digits, '_', '.' and '-', such as a pipeline's"
        )
        raise argparse.ArgumentTypeError(problem)
    return text


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/4")
    return int(parts[1]), int(parts[2])

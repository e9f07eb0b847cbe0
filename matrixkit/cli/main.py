"""The `matrixkit` command line."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path

from matrixkit.cli import (
    arguments,
    check,
    ci,
    commands,
    completion,
    debug_log,
    doctor,
    explain,
    help,
    init,
    lock,
    notify,
    repro,
    schema,
    show,
)
from matrixkit.cli.crash import crashes
from matrixkit.cli.messages import print_error
from matrixkit.cli.run_start import RunStart
from matrixkit.cli.signals import interrupt_on_stop_signals
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError, suggest

_EXIT_STATUSES = (
    "exit status: 0 green, 1 a cell failed, 2 bad usage or config, 3 no verdict, 130 interrupted"
)
Command = Callable[[argparse.Namespace], int]


def main(argv: Sequence[str] | None = None) -> int:
    crashes.watch_threads()
    try:
        status = _run_command(sys.argv[1:] if argv is None else list(argv))
    except Exception as error:
        crashes.add(error)
        return crashes.conclude()
    return crashes.conclude() if crashes.errors else status


def _run_command(words: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        interrupt_on_stop_signals()
        words = _command_first(words)
        with RunStart(words[1:], Path.cwd()) if words[:1] == ["run"] else nullcontext():
            args = parse(words)
            crashes.config = getattr(args, "config", None)
            debug_log.configure(verbose="verbose" in args)
            status = int(args.command(args))
        sys.stdout.flush()
    except MatrixkitError as error:
        return print_error(error)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except OSError as error:
        if error.errno == errno.ENOSPC:
            print_error(MatrixkitError(f"cannot write: {error.strerror}", "free some space"))
        elif not isinstance(error, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.NO_VERDICT
    return status


def _command_first(words: list[str]) -> list[str]:
    """Move a `-v` that comes before the command's name to after it."""
    flags = list(takewhile(lambda word: word in arguments.VERBOSE, words))
    rest = words[len(flags) :]
    return [*rest[:1], *flags, *rest[1:]]


def parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    if completion.ASKING in os.environ:
        completion.answer(parser)
    choices = help.subcommands(parser)
    if words[:1] == ["ci"]:
        return choices["ci"].parse_args(words[1:])
    if words and words[0] in choices:
        # Intermixed, so that patterns may come after options too.
        return choices[words[0]].parse_intermixed_args(words[1:])
    if words and not words[0].startswith("-"):
        raise UsageError(f"there is no command {words[0]!r}", suggest(words[0], choices))
    if parser.parse_args(words).version:
        from importlib.metadata import version

        from matrixkit.model.distribution import DISTRIBUTION

        print(f"matrixkit {version(DISTRIBUTION)}")
        parser.exit()
    parser.print_help(sys.stderr)
    raise SystemExit(ExitCode.USAGE)


def build_parser() -> argparse.ArgumentParser:
    parser = arguments.Parser(
        prog="matrixkit",
        description="Run an ML repository's examples and matrices, in containers or on the host.",
        epilog=_EXIT_STATUSES,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    # These abbreviations of --version would otherwise be ambiguous beside --verbose.
    parser.add_argument(
        "--v", "--ve", "--ver", dest="version", action="store_true", help=argparse.SUPPRESS
    )
    chooser = parser.add_subparsers(metavar="COMMAND", title="commands")

    def add_plain(name: str, command: Command, summary: str) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = chooser.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        added.set_defaults(command=command)
        return added

    def add(name: str, command: Command, summary: str) -> argparse.ArgumentParser:
        added = add_plain(name, command, summary)
        added.add_argument(
            "--config", metavar="FILE", help="by default, the nearest matrixkit.yaml"
        )
        return added

    _add_commands(add)
    ci.add_commands(add_plain("ci", ci.github, ci.SUMMARY))
    add_plain("schema", schema.print_schema, schema.SUMMARY)
    completion.add_options(add_plain("completion", completion.shell_script, completion.SUMMARY))
    for command in help.every_command(parser).values():
        arguments.add_verbose_option(command)
    help.add_examples(parser)
    return parser


def _add_commands(add: Callable[[str, Command, str], argparse.ArgumentParser]) -> None:
    listing = add("list", commands.list_cells, "list the cells")
    arguments.add_selection_options(listing)
    listing.add_argument("--json", action="store_true", help="print them with their settings")
    listing.add_argument("--why", action="store_true", help="say why each is or is not selected")

    running = add("run", commands.run, "run cells, and print one summary")
    running.epilog = _EXIT_STATUSES
    arguments.add_run_options(running)

    report = add("report", commands.report, "print a run's report, and exit with its verdict")
    arguments.add_runs(report)
    arguments.add_runner(report)
    formats = ("text", "json", "junit", "markdown", "html")
    report.add_argument("--format", choices=formats, default="text", help="by default, text")

    add("init", init.init, init.SUMMARY)
    check.add_options(add("check", check.check, check.SUMMARY))
    doctor.add_options(add("doctor", doctor.doctor, doctor.SUMMARY))
    show.add_options(add("show", show.show, show.SUMMARY))
    repro.add_options(add("repro", repro.repro, "run a cell as it was recorded"))
    explain.add_comparison_options(add("why", explain.why, "show what differs from its last pass"))
    explain.add_blame_options(add("blame", explain.blame, "find the difference that broke it"))
    lock.add_options(add("lock", lock.lock, lock.SUMMARY))

    notify.add_options(add("notify", notify.notify, notify.SUMMARY))

    clean = add("clean", commands.clean, "remove what dead runs left, and what is beyond keep")
    clean.add_argument("--dry-run", action="store_true", help="only name what would be removed")
    clean.add_argument("--all", action="store_true", help="keep only what live runs are using")

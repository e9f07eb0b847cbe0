"""The `matrixkit` command line."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from itertools import takewhile
from pathlib import Path

from matrixkit.cli import arguments, debug_log
from matrixkit.cli.crash import crashes
from matrixkit.cli.parser import build_parser
from matrixkit.cli.process import interrupt_on_stop_signals, print_error
from matrixkit.cli.run_start import RunStart
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError, suggest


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
            args.quiet = "quiet" in args
            crashes.config = args.config
            debug_log.configure(verbose="verbose" in args)
            module, function = args.function.split(".")
            command = getattr(import_module(f"matrixkit.cli.commands.{module}"), function)
            status = int(command(args))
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
    """Move a `-v` or `-q` that comes before the command's name to after it."""
    flags = list(takewhile(lambda word: word in (*arguments.VERBOSE, *arguments.QUIET), words))
    rest = words[len(flags) :]
    return [*rest[:1], *flags, *rest[1:]]


def parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    # A shell's script sets this when it asks for completions.
    if "_ARGCOMPLETE" in os.environ:
        from matrixkit.cli.commands.completion import complete

        complete(parser)
    if words[:1] == ["ci"]:
        return parser.commands["ci"].parse_args(words[1:])
    if words[:1] == ["run"]:
        return arguments.parse_run(parser.commands["run"], words[1:])
    if words and words[0] in parser.commands:
        # Intermixed, so that patterns may come after options too.
        return parser.commands[words[0]].parse_intermixed_args(words[1:])
    if words and not words[0].startswith("-"):
        raise UsageError(f"there is no command {words[0]!r}", suggest(words[0], parser.commands))
    if parser.parse_args(words).version:
        print(f"matrixkit {debug_log.own_version()}")
        parser.exit()
    parser.print_help(sys.stderr)
    raise SystemExit(ExitCode.USAGE)

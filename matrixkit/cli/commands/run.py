"""`matrixkit run` and `report`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.process import print_warning, program
from matrixkit.cli.runs import Runs
from matrixkit.model.errors import UsageError
from matrixkit.model.gc import without_garbage_collection
from matrixkit.model.text import one_line, plain
from matrixkit.plan.patterns import matches
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select
from matrixkit.record.record import Record
from matrixkit.report.invocation import Invocation
from matrixkit.source.listing import STATE_FOLDER


def run(args: Namespace) -> int:
    with without_garbage_collection():
        from matrixkit.cli.console_run import ConsoleRun

    project = load_project(args.config)
    # In earlier releases, `run -- PATTERN` named cells.
    names_cells = args.arguments and all(matches(word, project.cells) for word in args.arguments)
    if names_cells and not args.patterns:
        print_warning(
            "the words after -- name cells, so they select those and are no arguments; "
            "to pass them on, write a pattern before --"
        )
        args.patterns, args.arguments = args.arguments, []
    selection = select(project, arguments.criteria(args, project, Path.cwd()))
    options = arguments.run_options(args, Path.cwd())
    console_run = ConsoleRun(project.context, selection, options, brief=args.quiet)
    console_run.execute([cell.id for cell in selection.cells])
    if options.blame:
        from matrixkit.cli.blame_after_run import blame_new_failures

        runs = Runs(Path.cwd(), args.config)
        blame_new_failures(console_run, project.context, options.blame, runs, quiet=args.quiet)
    return console_run.summarise(_invocation(args), Path.cwd())


def report(args: Namespace) -> int:
    from matrixkit.report import formats, text

    path = None if args.report_file in (None, "-") else Path(args.report_file)
    name = _format(args, path)
    runs = Runs(Path.cwd(), args.config)
    record = runs.read(args.runs, args.against, one_offs=True, runner=args.runner)
    if args.open and path is None:
        path = _page_for(record)
    if path:
        _save(args, name, record, path)
    elif name == "text":
        text.print_final_summary(record, _invocation(args), Path.cwd(), brief=args.quiet)
        return record.verdict
    else:
        formats.write(name, record, _invocation(args))
    if record.outdated:
        print_warning(one_line(record.outdated, 700))
    if path and args.open:
        _open_in_browser(path)
    return record.verdict


def _format(args: Namespace, path: Path | None) -> str:
    from matrixkit.report.formats import BY_SUFFIX

    if path and os.path.isdir(path):
        raise UsageError(f"-o {args.report_file!r} is a folder", "name a file, such as report.html")
    if args.open and args.report_file == "-":
        raise UsageError("--open needs a file", "drop -o, or name one")
    if not isinstance(args.format, arguments.Default):
        return str(args.format)
    by_suffix = BY_SUFFIX.get(path.suffix.lower()) if path else None
    return by_suffix or ("html" if args.open else "text")


def _page_for(record: Record) -> Path:
    """Choose a file that is removed with the run. A folder that the user named is left alone."""
    import tempfile

    is_kept_run = record.folder.parts[-3:-1] == (STATE_FOLDER, "runs")
    if is_kept_run and os.access(record.folder, os.W_OK):
        return record.folder / "report.html"
    return Path(tempfile.mkdtemp(prefix="matrixkit-"), "report.html")


def _save(args: Namespace, name: str, record: Record, path: Path) -> None:
    from matrixkit.report import formats, text

    if name == "text":
        lines = text.summary(record, _invocation(args), Path.cwd(), brief=args.quiet)
        formats.save((f"{line.plain}\n" for line in lines), path)
    else:
        formats.save(formats.render(name, record, _invocation(args), path), path)
    if not args.quiet:
        print(plain(f"wrote {path}"), file=sys.stderr)


def _open_in_browser(path: Path) -> None:
    import webbrowser

    address = path.resolve().as_uri()
    if not webbrowser.open(address):
        print_warning(f"no browser could be started; open {address} yourself, or set BROWSER")


def _invocation(args: Namespace) -> Invocation:
    config = ("--config", args.config) if args.config else ()
    return Invocation(program("matrixkit"), ("run", *config))

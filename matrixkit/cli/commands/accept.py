"""`matrixkit accept`, which makes a run's values the golden ones."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.cli.process import print_error, print_warning
from matrixkit.cli.runs import Runs
from matrixkit.explain.acceptance import Update, plan_acceptance
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.result import Status
from matrixkit.model.text import counted, some
from matrixkit.plan import patterns
from matrixkit.plan.project import config_path, load_project
from matrixkit.record.record import Record, read_record
from matrixkit.report import golden_changes
from matrixkit.report.terminal import show
from matrixkit.source.listing import list_source

_MOST_NAMED = 5


def accept(args: Namespace) -> int:
    config = config_path(args.config)
    if not config.is_file():
        raise UsageError(f"there is no config {args.config}", "name the project's matrixkit.yaml")
    root = config.parent
    records = _records(Runs(Path.cwd(), config), args.from_run)
    latest = records[0].plan.run_id if args.from_run is None else None
    plan = plan_acceptance(_selected(_cells(records, config), args.patterns), root, latest)
    done = []
    for update in plan.updates:
        try:
            if not args.dry_run:
                update.write(root)
        except MatrixkitError as error:
            plan.refusals.append(error)
            continue
        done.append(update)
        if not args.quiet:
            show(golden_changes.lines(update))
    if done and not args.dry_run:
        _warn_of_unread(done, root)
    for refusal in plan.refusals:
        print_error(refusal)
    if not args.quiet:
        print(_summary(len(done), len(plan.unchanged), len(plan.refusals), dry_run=args.dry_run))
    return ExitCode.FAILED if plan.refusals else ExitCode.GREEN


def _records(runs: Runs, name: str | None) -> list[Record]:
    """Return the named run, or else the project's runs that are no one-offs, newest first."""
    if name is not None:
        return [runs.read([name], one_offs=True)]
    records = []
    for folder in runs.all_folders():
        # Another run may be pruning it.
        with suppress(UsageError):
            records.append(read_record(folder))
    if ordinary := [record for record in records if not record.plan.is_one_off]:
        return ordinary
    problem = "this project has no run yet"
    if records:
        problem = "this project has only repros and runs with arguments"
    raise UsageError(f"nothing to accept: {problem}", "run the cells, or name a run with --from")


def _cells(records: Sequence[Record], config: Path) -> dict[str, RecordedCell]:
    """Find each cell in the first record that was to run it."""
    known: dict[str, RecordedCell] = {}
    for record in records:
        own = {cell.id for cell in record.plan.own_cells}
        for cell, result in record.rows:
            if cell.id in own:
                known.setdefault(cell.id, RecordedCell(record, cell, result))
    # A cell that has been renamed would otherwise compete with its successor for the file.
    earlier = [each for each in known.values() if each.record is not records[0]]
    if any(each.settings.golden for each in earlier):
        for gone in {each.cell.id for each in earlier} - load_project(config).cells.keys():
            del known[gone]
    return known


def _selected(known: dict[str, RecordedCell], wanted: Sequence[str]) -> list[RecordedCell]:
    """Keep the wanted cells that have golden metrics, and were not skipped."""
    selected = patterns.select(wanted, known) if wanted and known else known.keys()
    cells = [each for cell_id, each in known.items() if cell_id in selected]
    cells = [each for each in cells if each.settings.golden_metrics]
    if not cells:
        raise UsageError(
            "nothing to accept: none of these cells ran with golden and a tolerance",
            "give a cell golden, and one of its metrics a tolerance; then run it",
        )
    ran = [each for each in cells if each.result.status is not Status.SKIPPED]
    skipped = [each.cell.id for each in cells if each.result.status is Status.SKIPPED]
    if not ran:
        problem = f"nothing to accept: the last run skipped {some(skipped, _MOST_NAMED)}"
        raise UsageError(problem, "name a run that has values with --from")
    if skipped:
        print_warning(f"there are no values for the skipped {some(skipped, _MOST_NAMED)}")
    return ran


def _warn_of_unread(written: Sequence[Update], root: Path) -> None:
    """Name the files that the next run of their cells would not read."""
    source = list_source(root).file_set
    for update in written:
        refs = (change.offer.recorded.settings.ref for change in update.changes)
        if update.path not in source:
            print_warning(f"no run sees {update.path} while git ignores it; use git add --force")
        elif ref := next(filter(None, refs), None):
            print_warning(f"with ref: {ref}, a cell reads that revision's {update.path}, not this")


def _summary(written: int, unchanged: int, refused: int, *, dry_run: bool) -> str:
    if not written and not refused:
        return "nothing to accept: the golden files have these values already"
    parts = [f"{'would write' if dry_run else 'wrote'} {counted(written, 'file')}"]
    if unchanged:
        parts.append(f"{unchanged} unchanged")
    if refused:
        parts.append(counted(refused, "error"))
    return ", ".join(parts)

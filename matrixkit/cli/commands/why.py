"""`matrixkit why`, which compares a cell with its last pass, or with another cell."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from matrixkit.cli.runs import Runs
from matrixkit.explain.recorded_cell import RecordedCell, find_recorded_cell, last_pass
from matrixkit.explain.sibling import passing_sibling
from matrixkit.explain.state import State, changes_between
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.plan.project import config_path
from matrixkit.report import data, explanation
from matrixkit.report.terminal import show
from matrixkit.source.git import Commits

_MOST_COMMITS_LISTED = 10


def why(args: Namespace) -> int:
    bad, good = cell_and_pass(args)
    changes = changes_between(good, bad) if good else []
    if not args.json:
        commits = _commits_between(args, good, bad) if good else []
        show(explanation.why(bad, good, changes, commits))
        return ExitCode.GREEN
    answer = {
        "cell": bad.cell.id,
        "run": bad.run_id,
        "last_pass": good.run_id if good else None,
        "status": bad.result.status.value,
        "cause": bad.result.outcome.cause,
        "reason": bad.result.outcome.reason,
        "history": data.of_history(bad.result),
        "changes": [change.as_json() for change in changes],
        "against_cell": good.cell.id if good and args.against_cell is not None else None,
    }
    print(data.as_json(answer))
    return ExitCode.GREEN


def recorded_cell(args: Namespace) -> RecordedCell:
    folders = Runs(Path.cwd(), args.config).newest_first(args.from_run)
    return find_recorded_cell(args.cell, folders, args.from_run or "this project's history")


def cell_and_pass(args: Namespace) -> tuple[RecordedCell, RecordedCell | None]:
    runs = Runs(Path.cwd(), args.config)
    bad = recorded_cell(args)
    if args.against_cell is not None:
        return bad, _sibling(args, runs, bad)
    if args.against is not None:
        good = last_pass(bad, runs.newest_first(args.against))
        record, _ = runs.compare(bad.record, args.against)
        return RecordedCell.only_one_in(record), good
    folders = runs.newest_first(args.from_run) if args.from_run else []
    # A downloaded record can be explained where there is no project.
    with suppress(UsageError):
        folders += runs.newest_first(None)
    return bad, last_pass(bad, folders)


def _sibling(args: Namespace, runs: Runs, bad: RecordedCell) -> RecordedCell:
    if args.against is not None:
        return passing_sibling(
            args.against_cell, bad, runs.newest_first(args.against), args.against
        )
    # The same run goes first, as there the two had the same source.
    folders = [bad.record.folder, *(runs.newest_first(args.from_run) if args.from_run else [])]
    with suppress(UsageError):
        folders += runs.newest_first(None)
    return passing_sibling(args.against_cell, bad, folders, "this project's history")


def _commits_between(args: Namespace, good: RecordedCell, bad: RecordedCell) -> list[str]:
    """Describe the commits since the last pass, newest first, if this clone has them."""
    first, last = State.of(good).code.commit, State.of(bad).code.commit
    if not first or not last or bad.settings.repo:
        return []
    try:
        commits = Commits(config_path(args.config).parent)
        newest_first = commits.between(first, last)[::-1]
        lines = [commits.describe(commit) for commit in newest_first[:_MOST_COMMITS_LISTED]]
    except UsageError:
        return []
    if len(newest_first) > len(lines):
        lines.append(f"and {len(newest_first) - len(lines)} more")
    return lines

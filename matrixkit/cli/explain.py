"""`matrixkit why` and `blame`, which compare a cell with its last pass."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.cli import recorded
from matrixkit.cli.runs import Runs
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.plan.project import config_path

if TYPE_CHECKING:
    from matrixkit.explain.recorded_cell import RecordedCell

_MOST_COMMITS_LISTED = 10


def add_comparison_options(parser: ArgumentParser) -> None:
    recorded.add_cell(parser)
    parser.add_argument("--against", metavar="RUN", help="where to find its last pass")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def add_blame_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser)
    parser.add_argument(
        "--repeat",
        type=int,
        metavar="N",
        help="run each side of a culprit N times (3; 6 for a cell that has been flaky)",
    )


def why(args: Namespace) -> int:
    from matrixkit.explain import differences
    from matrixkit.report import data, explanation
    from matrixkit.report.terminal import show

    bad, good = _both_ends(args)
    changes = differences.changes(good, bad) if good else []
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
        "changes": list(map(asdict, changes)),
    }
    print(data.as_json(answer))
    return ExitCode.GREEN


def blame(args: Namespace) -> int:
    from matrixkit.cli.blaming import find_culprit
    from matrixkit.report import data, explanation
    from matrixkit.report.terminal import show

    if args.repeat is not None and args.repeat < 1:
        raise UsageError(f"--repeat {args.repeat} would prove nothing", "give 1 or more")
    bad, good = _both_ends(args)
    found, runs = find_culprit(recorded.project_context(args, bad), good, bad, args.repeat)
    if args.json:
        print(data.as_json({**asdict(found), "runs": runs}))
    else:
        show(explanation.finding(found, runs))
    return ExitCode.GREEN if found.culprit else ExitCode.NO_VERDICT


def _both_ends(args: Namespace) -> tuple[RecordedCell, RecordedCell | None]:
    from matrixkit.explain.recorded_cell import RecordedCell, last_pass

    runs, bad = Runs(Path.cwd(), args.config), recorded.occasion(args)
    if args.against is not None:
        good = last_pass(bad, runs.each(args.against))
        record, _ = runs.compare(bad.record, args.against)
        return RecordedCell(record, *record.rows[0]), good
    folders = runs.each(args.from_run) if args.from_run else []
    # A downloaded record can be explained where there is no project.
    with suppress(UsageError):
        folders += runs.each(None)
    return bad, last_pass(bad, folders)


def _commits_between(args: Namespace, good: RecordedCell, bad: RecordedCell) -> list[str]:
    from matrixkit.explain.commits import Commits
    from matrixkit.explain.state import State

    ends = [State.of(each).code.commit for each in (good, bad)]
    if not ends[0] or not ends[1] or bad.settings.repo:
        return []
    with suppress(UsageError):
        commits = Commits(config_path(args.config).parent)
        line = commits.between(ends[0], ends[1])[::-1]
        more = [f"and {len(line) - _MOST_COMMITS_LISTED} more"] * (len(line) > _MOST_COMMITS_LISTED)
        return [*map(commits.describe, line[:_MOST_COMMITS_LISTED]), *more]
    return []

"""`matrixkit repro`, `why` and `blame`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.frontends.messages import program
from matrixkit.frontends.runs import Runs
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.plan.project import Home, config_path, load_project
from matrixkit.report.invocation import Invocation

if TYPE_CHECKING:
    from matrixkit.explain.occasion import Occasion
    from matrixkit.frontends.attended import AttendedRun

_MOST_COMMITS_LISTED = 10


def add_repro_options(parser: ArgumentParser) -> None:
    _add_cell(parser)
    add = parser.add_argument
    add(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help="alter one setting",
    )
    add("--fresh", action="store_true", help="build each snapshot anew")
    add("--output", metavar="DIR", help="write the record here, not in .matrixkit/runs")


def add_comparison_options(parser: ArgumentParser) -> None:
    _add_cell(parser)
    parser.add_argument("--against", metavar="RUN", help="where to find its last pass")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def _add_cell(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a cell's id")
    parser.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN",
        help="by default, the latest run that has the cell",
    )


def repro(given: Namespace) -> int:
    from matrixkit.explain.repro import prepare_repro
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State
    from matrixkit.frontends.attended import AttendedRun

    occasion = _occasion(given)
    home = _home(given, occasion)
    restored = Restorer(home, occasion).restore(State.of(occasion))
    selection, options = prepare_repro(home, occasion, restored, given.assignments)
    output = Path(given.output).resolve() if given.output else None
    attended = AttendedRun(home, selection, replace(options, fresh=given.fresh, output=output))
    attended.execute([occasion.cell.id])
    _compare_with_record(attended, occasion)
    words = (*program("matrixkit"), "repro", "--from", given.from_run or occasion.run_id)
    return attended.summarise(Invocation(words), Path.cwd())


def _compare_with_record(attended: AttendedRun, recorded: Occasion) -> None:
    from matrixkit.explain.occasion import occasion_in
    from matrixkit.explain.restore import package_gaps

    if (result := attended.run.results.get(recorded.cell.id)) is None or not result.attempts:
        return
    now = occasion_in(attended.run.folder, recorded.cell.id)
    for gap in package_gaps(recorded.packages or {}, now.packages):
        attended.run.note(f"not restored: {gap}")
    before = recorded.result
    same = (before.status, before.outcome.cause) == (result.status, result.outcome.cause)
    cause = f" ({before.outcome.cause})" if before.outcome.cause else ""
    attended.run.note(
        f"it ended {'as' if same else 'otherwise than'} recorded: {before.status.value}{cause}"
    )


def why(given: Namespace) -> int:
    from matrixkit.explain import differences
    from matrixkit.report import data, explanation
    from matrixkit.report.terminal import show

    bad, good = _both_ends(given)
    changes = differences.changes(good, bad) if good else []
    if not given.json:
        commits = _commits_between(given, good, bad) if good else []
        show(explanation.why(bad, good, changes, commits))
        return ExitCode.GREEN
    about = {"cell": bad.cell.id, "run": bad.run_id, "last_pass": good.run_id if good else None}
    outcome = {
        "status": bad.result.status.value,
        "cause": bad.result.outcome.cause,
        "reason": bad.result.outcome.reason,
    }
    history = data.of_history(bad.result)
    print(
        data.as_json(
            {**about, **outcome, "history": history, "changes": list(map(asdict, changes))}
        )
    )
    return ExitCode.GREEN


def blame(given: Namespace) -> int:
    from matrixkit.frontends.blaming import find_culprit
    from matrixkit.report import data, explanation
    from matrixkit.report.terminal import show

    bad, good = _both_ends(given)
    found, runs = find_culprit(_home(given, bad), good, bad)
    if given.json:
        print(data.as_json({**asdict(found), "runs": runs}))
    else:
        show(explanation.finding(found, runs), sys.stdout)
    return ExitCode.GREEN if found.culprit else ExitCode.NO_VERDICT


def _occasion(given: Namespace) -> Occasion:
    from matrixkit.explain.occasion import find_occasion

    folders = Runs(Path.cwd(), given.config).each(given.from_run)
    return find_occasion(given.cell, folders, given.from_run or "this project's history")


def _both_ends(given: Namespace) -> tuple[Occasion, Occasion | None]:
    from matrixkit.explain.occasion import last_pass, occasion_against

    runs, bad = Runs(Path.cwd(), given.config), _occasion(given)
    if given.against is not None:
        return occasion_against(bad, runs.earlier(given.against)), last_pass(
            bad, runs.each(given.against)
        )
    folders = runs.each(given.from_run) if given.from_run else []
    # A downloaded record can be explained where there is no project.
    with suppress(UsageError):
        folders += runs.each(None)
    return bad, last_pass(bad, folders)


def _home(given: Namespace, occasion: Occasion) -> Home:
    """Today's config gives only this machine's own devices, and may be broken or gone."""
    pools = occasion.record.plan.pools
    with suppress(UsageError):
        home = load_project(given.config).home
        return replace(home, pools={**pools, **home.pools})
    with suppress(UsageError):
        return Home(config_path(given.config).parent, pools)
    return Home(Path.cwd(), pools)


def _commits_between(given: Namespace, good: Occasion, bad: Occasion) -> list[str]:
    from matrixkit.explain.commits import Commits
    from matrixkit.explain.state import State

    ends = [State.of(each).code.commit for each in (good, bad)]
    if not ends[0] or not ends[1] or bad.settings.repo:
        return []
    with suppress(UsageError):
        commits = Commits(config_path(given.config).parent)
        line = commits.between(ends[0], ends[1])[::-1]
        more = [f"and {len(line) - _MOST_COMMITS_LISTED} more"] * (len(line) > _MOST_COMMITS_LISTED)
        return [*map(commits.describe, line[:_MOST_COMMITS_LISTED]), *more]
    return []

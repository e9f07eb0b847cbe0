"""`matrixkit repro`, `why` and `blame`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.frontends.arguments import add_shell_options
from matrixkit.frontends.messages import program
from matrixkit.frontends.runs import Runs
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.plan.project import Home, config_path, load_project
from matrixkit.report.invocation import Invocation

if TYPE_CHECKING:
    from matrixkit.explain.occasion import Occasion
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State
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
    add_shell_options(parser)


def add_comparison_options(parser: ArgumentParser) -> None:
    _add_cell(parser)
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


def _add_cell(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a cell's id")
    parser.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN",
        help="by default, the latest run that has the cell",
    )


def repro(given: Namespace) -> int:
    from matrixkit.explain.installs import refused_pins
    from matrixkit.explain.restore import Restorer
    from matrixkit.explain.state import State

    occasion = _occasion(given)
    restorer, state = Restorer(_home(given, occasion), occasion), State.of(occasion)
    while True:
        attended = _run_again(given, restorer, state)
        record = attended.finish()
        # As when one step installs a version, and a later one replaces it.
        refused = refused_pins(record) & state.held_packages.keys()
        if not refused or attended.run.was_interrupted or attended.shell_status is not None:
            break
        attended.give_up_control()
        print(f"again, leaving {', '.join(sorted(refused))} to set-up", file=sys.stderr)
        kept = {name: each for name, each in state.packages.items() if name not in refused}
        state = replace(state, packages=kept)
    words = (*program("matrixkit"), "repro", "--from", given.from_run or occasion.run_id)
    return attended.summarise(Invocation(words), Path.cwd())


def _run_again(given: Namespace, restorer: Restorer, state: State) -> AttendedRun:
    from matrixkit.explain.repro import prepare_repro
    from matrixkit.frontends.attended import AttendedRun

    home, occasion = restorer.home, restorer.occasion
    output = Path(given.output).resolve() if given.output else None
    if output == occasion.record.folder.resolve():
        raise UsageError("--output names the record that is to be repeated", "name another folder")
    selection, options = prepare_repro(home, occasion, restorer.restore(state), given.assignments)
    options = replace(options, fresh=given.fresh or options.fresh, output=output, shell=given.shell)
    attended = AttendedRun(home, selection, options)
    attended.execute([occasion.cell.id])
    if attended.shell_status is None:
        _compare_with_record(attended, occasion)
    return attended


def _compare_with_record(attended: AttendedRun, recorded: Occasion) -> None:
    from matrixkit.explain.likeness import is_same_failure
    from matrixkit.explain.occasion import occasion_in
    from matrixkit.explain.restore import package_gaps

    result = attended.run.results.get(recorded.cell.id)
    if result is None or not (result.status.is_pass or result.status.is_failure):
        return
    now = occasion_in(attended.run.folder, recorded.cell.id)
    for gap in package_gaps(recorded.packages or {}, now.packages):
        attended.run.note(f"not restored: {gap}")
    before = recorded.result.outcome
    was = before.status.value + (f" ({before.cause})" if before.cause else "")
    if (before.status.is_pass and result.status.is_pass) or is_same_failure(before, result.outcome):
        attended.run.note(f"it ended as recorded: {was}")
    else:
        reason = f": {before.reason}" if before.reason else ""
        attended.run.note(f"it ended otherwise than recorded, which was {was}{reason}")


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

    if given.repeat is not None and given.repeat < 1:
        raise UsageError(f"--repeat {given.repeat} would prove nothing", "give 1 or more")
    bad, good = _both_ends(given)
    found, runs = find_culprit(_home(given, bad), good, bad, given.repeat)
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
    from matrixkit.explain.occasion import Occasion, last_pass

    runs, bad = Runs(Path.cwd(), given.config), _occasion(given)
    if given.against is not None:
        good = last_pass(bad, runs.each(given.against))
        record, _ = runs.compare(bad.record, given.against)
        return Occasion(record, *record.rows[0]), good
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

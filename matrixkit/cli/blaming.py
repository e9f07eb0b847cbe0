"""Running `blame`'s trials, with progress on standard error."""

from __future__ import annotations

import sys
from dataclasses import replace

from rich.text import Text

from matrixkit.cli.console_run import ConsoleRun
from matrixkit.explain import differences
from matrixkit.explain.blame import Blame, Finding
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.repro import moved_models, run_arguments
from matrixkit.explain.restore import Restored, Restorer
from matrixkit.explain.search import Search
from matrixkit.explain.state import State
from matrixkit.explain.trials import CellTrialRunner
from matrixkit.model.result import Status
from matrixkit.model.text import counted, one_line
from matrixkit.plan.project import ProjectContext
from matrixkit.record.record import Record
from matrixkit.record.store import RunStore
from matrixkit.report import explanation
from matrixkit.report.terminal import show

_REPEATS = 3
_REPEATS_IF_FLAKY = 6


def find_culprit(
    project: ProjectContext, good: RecordedCell | None, bad: RecordedCell, repeats: int | None
) -> tuple[Finding, int]:
    """The finding, and how many runs it took."""
    if not bad.result.status.is_failure:
        status = bad.result.status.value
        return Finding(None, f"the code did not fail in run {bad.run_id}: the cell is {status}"), 0
    if bad.cell.defect and (bad.settings.ref or bad.settings.repo):
        return Finding(None, f"the cell was never started: {bad.cell.defect}"), 0
    if good is None:
        return Finding(None, "no pass is on record to start from; name one with --against RUN"), 0
    for end in (good, bad):
        if name := end.masked_command(end.settings):
            return Finding(
                None, f"run {end.run_id} cannot be repeated: its {name} held a secret"
            ), 0
    _say(Text(f"good: run {good.run_id}; bad: run {bad.run_id}"))
    store = RunStore(project.state / "blame")
    for run_id in store.ids():
        if not store.is_live(run_id):
            store.remove(run_id)
    changes = differences.changes(good, bad)
    trials = CellTrialRunner(
        Restorer(project, bad),
        lambda restored: _execute(project, bad, restored, store),
        started=_announce,
        ended=lambda *said: _say(explanation.trial_line(*said)),
        note=lambda text: _say(Text(one_line(text), "dim")),
        offline=any(change.kind == "model" for change in changes) or bool(moved_models(bad)),
        bad_packages=State.of(bad).pinnable_packages,
    )
    has_flaked = any(
        each.status is Status.FLAKY for each in (*bad.result.past, *good.result.history)
    )
    repeats = repeats or (_REPEATS_IF_FLAKY if has_flaked else _REPEATS)
    hosts = [change for change in changes if change.kind == "host"]
    search = Search(trials, bad.result.outcome, repeats)
    try:
        ends = trials.restorer.with_builds_following(State.of(good), State.of(bad))
        found = Blame(*ends, search, hosts).find()
    except KeyboardInterrupt:
        _say(
            Text(f"interrupted after {counted(len(search.trials), 'run')}, so no culprit is named")
        )
        raise
    _say(Text(f"the runs' records are in {store.state.relative_to(project.root) / 'runs'}", "dim"))
    return found, trials.count


def _execute(
    project: ProjectContext, bad: RecordedCell, restored: Restored, store: RunStore
) -> Record:
    selection, options = run_arguments(bad, restored, restored.gaps)
    console_run = ConsoleRun(project, selection, replace(options, store=store), quiet=True)
    try:
        console_run.execute([bad.cell.id])
        return console_run.finish()
    finally:
        console_run.give_up_control()


def _announce(number: int, title: str) -> None:
    # In a log, the line with the answer is enough.
    if sys.stderr and sys.stderr.isatty():
        _say(Text(f"run {number}: {one_line(title)}…", "dim"))


def _say(line: Text) -> None:
    show([line], sys.stderr)

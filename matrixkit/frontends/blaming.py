"""Running `blame`'s trials, with progress on standard error."""

from __future__ import annotations

import sys
from dataclasses import replace

from rich.text import Text

from matrixkit.explain import differences
from matrixkit.explain.blame import Blame, Finding
from matrixkit.explain.occasion import Occasion
from matrixkit.explain.repro import as_run
from matrixkit.explain.restore import Restored, Restorer
from matrixkit.explain.state import State
from matrixkit.explain.trials import Trials
from matrixkit.frontends.attended import AttendedRun
from matrixkit.model.text import one_line
from matrixkit.plan.project import Home
from matrixkit.record.record import Record
from matrixkit.record.store import RunStore
from matrixkit.report import explanation
from matrixkit.report.terminal import show


def find_culprit(home: Home, good: Occasion | None, bad: Occasion) -> tuple[Finding, int]:
    """The finding, and how many runs it took."""
    if not bad.result.status.is_failure:
        status = bad.result.status.value
        return Finding(None, f"the code did not fail in run {bad.run_id}: the cell is {status}"), 0
    if good is None:
        return Finding(None, "no pass is on record to start from; name one with --against RUN"), 0
    changes = differences.changes(good, bad)
    _say(Text(f"good: run {good.run_id}; bad: run {bad.run_id}"))
    store = RunStore(home.state / "blame")
    for run_id in store.ids():
        if not store.is_live(run_id):
            store.remove(run_id)

    def run(restored: Restored) -> Record:
        selection, options = as_run(bad, restored, restored.gaps)
        attended = AttendedRun(home, selection, replace(options, store=store), quiet=True)
        attended.execute([bad.cell.id])
        record = attended.finish()
        attended.give_up_control()
        return record

    trials = Trials(
        Restorer(home, bad),
        run,
        started=lambda number, title: _say(Text(f"run {number}: {one_line(title)}…", "dim")),
        ended=lambda trial: _say(explanation.trial_line(len(trials.done), trial)),
        offline=any(change.kind == "model" for change in changes),
    )
    hosts = [change for change in changes if change.kind == "host"]
    found = Blame(State.of(good), State.of(bad), trials, host_changes=hosts).find()
    _say(Text(f"the runs' records are in {store.state / 'runs'}", "dim"))
    return found, len(trials.done)


def _say(line: Text) -> None:
    show([line], sys.stderr)

"""One search for a culprit, whose trials are runs with their progress on standard error."""

from __future__ import annotations

import sys
import threading
import time
from dataclasses import dataclass, replace

from rich.text import Text

from matrixkit.cli.console_run import ConsoleRun
from matrixkit.cli.runs import scratch_store
from matrixkit.explain.blame import Blame, Finding
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.repro import moved_models, run_arguments
from matrixkit.explain.restore import Restored, Restorer
from matrixkit.explain.search import Answer, NoCulpritError, Search, Trial, WholeCellNeededError
from matrixkit.explain.state import State, changes_between
from matrixkit.explain.trials import CellTrialRunner, failing_tests
from matrixkit.model.result import Status
from matrixkit.model.text import counted, duration, one_line, some
from matrixkit.plan.project import ProjectContext
from matrixkit.record.record import Record
from matrixkit.report import explanation
from matrixkit.report.terminal import show

_REPEATS = 3
_REPEATS_IF_FLAKY = 6
# The whole cell then gives one more answer.
_REPEATS_OF_TESTS = 1
_OUT_OF_TIME = "the time for blame ran out"


def why_not_search(good: RecordedCell | None, bad: RecordedCell) -> str | None:
    if bad.result.outcome.cause == "needs":
        return f"it never started, as {bad.result.outcome.reason}; blame that cell"
    if not bad.result.status.is_failure:
        return f"the code did not fail in run {bad.run_id}: the cell is {bad.result.status.value}"
    if bad.cell.defect and (bad.settings.ref or bad.settings.repo):
        return f"the cell was never started: {bad.cell.defect}"
    if good is None:
        return "no pass is on record to start from; name one with --against RUN"
    for end in (good, bad):
        for each in (end, *end.needs.values()):
            if name := each.masked_command(each.settings):
                whose = f"its {name}" if each is end else f"the {name} of {each.cell.id}"
                return f"run {end.run_id} cannot be repeated: {whose} held a secret"
    return None


@dataclass
class CulpritSearch:
    project: ProjectContext
    good: RecordedCell
    bad: RecordedCell
    quiet: bool = False
    repeats: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        self._store = scratch_store(self.project.state / "blame")
        self._started = time.monotonic()
        self._finished_runs = 0
        self._changes = changes_between(self.good, self.bad)
        has_new_model = any(change.kind == "model" for change in self._changes)
        self._runner = CellTrialRunner(
            Restorer(self.project, self.bad),
            self._execute,
            ended=self._show_trial,
            note=lambda text: self._say(Text(one_line(text), "dim")),
            offline=has_new_model or bool(moved_models(self.bad)),
            bad=State.of(self.bad),
        )

    @property
    def runs(self) -> int:
        return self._runner.count

    def find(self) -> Finding:
        good, bad = self.good, self.bad
        sibling = f"{good.cell.id} in " if good.cell.id != bad.cell.id else ""
        self._say(Text(one_line(f"good: {sibling}run {good.run_id}; bad: run {bad.run_id}")))
        try:
            found = self._search_failing_tests() or self._search((), _REPEATS)
        except KeyboardInterrupt:
            done = counted(self._finished_runs, "run")
            self._say(Text(f"interrupted after {done}, so no culprit is named"))
            raise
        records = self._store.state.relative_to(self.project.root) / "runs"
        self._say(Text(f"the runs' records are in {records}", "dim"))
        return found

    def _search_failing_tests(self) -> Finding | None:
        if not (tests := failing_tests(self.bad)):
            return None
        self._say(Text(one_line(f"running only {some(tests, 3)}", 600), "dim"))
        try:
            return self._search(tests, _REPEATS_OF_TESTS)
        except WholeCellNeededError as error:
            self._say(Text(one_line(f"{error}; running the whole cell from here on", 600), "dim"))
            return None

    def _search(self, only_tests: tuple[str, ...], usual_repeats: int) -> Finding:
        good, bad = self.good, self.bad
        repeats = self.repeats or (_REPEATS_IF_FLAKY if self._has_flaked() else usual_repeats)
        search = Search(self._runner, bad.result.outcome, repeats, only_tests=only_tests)
        host_changes = [change for change in self._changes if change.kind == "host"]
        ends = self._runner.restorer.with_builds_following(State.of(good), State.of(bad))
        return Blame(*ends, search, host_changes).find()

    def _has_flaked(self) -> bool:
        good, bad = self.good.result, self.bad.result
        if bad.tests and any(failure.is_flaky for failure in bad.tests.failures):
            return True
        return any(each.status is Status.FLAKY for each in (*bad.past, *good.history))

    def _show_trial(self, number: int, title: str, trial: Trial, answer: Answer) -> None:
        self._finished_runs = number
        self._say(explanation.trial_line(number, title, trial, answer))

    def _say(self, line: Text) -> None:
        if not self.quiet:
            show([line], sys.stderr)

    def _execute(self, restored: Restored, only_tests: tuple[str, ...]) -> Record:
        seconds_left = self._seconds_left()
        selection, options = run_arguments(self.bad, restored, restored.gaps)
        options = replace(options, store=self._store, is_trial=True, only_tests=only_tests)
        console_run = ConsoleRun(
            self.project,
            selection,
            options,
            is_trial=True,
            brief=self.quiet,
            caption=self._runner.current,
        )
        timer = threading.Timer(seconds_left or 0, console_run.run.abort, [_OUT_OF_TIME])
        if seconds_left is not None:
            timer.start()
        try:
            console_run.execute([self.bad.cell.id])
            record = console_run.finish()
        finally:
            timer.cancel()
            console_run.give_up_control()
        # A trial that was cut short says nothing.
        self._seconds_left()
        return record

    def _seconds_left(self) -> float | None:
        """Raises NoCulpritError if there are none."""
        if self.seconds is None:
            return None
        left = self._started + self.seconds - time.monotonic()
        if left <= 0:
            raise NoCulpritError(
                f"{_OUT_OF_TIME} after {duration(self.seconds)}, in {self._runner.current}; "
                "raise --blame-timeout, or use 'matrixkit blame'"
            )
        return left

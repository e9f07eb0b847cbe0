"""`run --blame`: searching for the culprits of a finished run's new failures."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from matrixkit.cli.console_run import ConsoleRun
from matrixkit.cli.crash import crashes
from matrixkit.cli.culprit_search import CulpritSearch, why_not_search
from matrixkit.cli.runs import Runs
from matrixkit.explain.blame import Finding
from matrixkit.explain.new_failures import (
    alike_groups,
    has_change,
    is_new_failure,
    may_hold_culprit,
)
from matrixkit.explain.recorded_cell import RecordedCell, last_pass
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.text import counted, one_line
from matrixkit.plan.project import ProjectContext
from matrixkit.report.terminal import show
from matrixkit.run.options import BlameRequest


def blame_new_failures(
    console_run: ConsoleRun,
    project: ProjectContext,
    request: BlameRequest,
    runs: Runs,
    *,
    quiet: bool,
) -> None:
    """The run's record is whole before this begins, so nothing here changes its verdict."""
    console_run.finish()
    if console_run.run.was_interrupted or crashes.errors:
        return
    searches = _Searches(console_run, project, request, runs, quiet)
    try:
        searches.run()
    except KeyboardInterrupt:
        searches.give_up("blame was interrupted")
    except MatrixkitError as error:
        searches.give_up(f"blame could not go on: {error.problem}")
    except Exception as error:
        crashes.add(error)
        searches.give_up("matrixkit crashed during blame")
    crashes.set_aside()


@dataclass
class _Searches:
    console_run: ConsoleRun
    project: ProjectContext
    request: BlameRequest
    runs: Runs
    quiet: bool
    # The new failures that have no finding yet.
    _open: dict[str, RecordedCell] = field(default_factory=dict)
    _folders: list[Path] = field(default_factory=list)

    def run(self) -> None:
        started = time.monotonic()
        record, _ = self.runs.compare(self.console_run.finish(), self.request.against)
        for cell, result in record.rows:
            if is_new_failure(result):
                self._open[cell.id] = RecordedCell(record, cell, result)
        if not self._open:
            return
        self.console_run.give_up_control()
        self._folders = self.runs.newest_first(self.request.against)
        searches_left = self.request.most
        while self._open and searches_left:
            groups = alike_groups(list(self._open.values()))
            seconds = self.request.seconds
            if seconds is not None:
                # An even share, so that one slow search does not use up the time of the rest.
                seconds_left = max(0.0, started + seconds - time.monotonic())
                seconds = seconds_left / min(searches_left, len(groups))
            if self._search(groups[0], seconds):
                searches_left -= 1
        limit = counted(self.request.most, "failure")
        self.give_up(f"it was not searched, as --blame is limited to {limit}")

    def give_up(self, reason: str) -> None:
        for bad in list(self._open.values()):
            self._store(bad, Finding(None, reason))

    def _search(self, group: list[RecordedCell], seconds: float | None) -> bool:
        """Give the first cell its finding, and the others if it fits. Returns whether any ran."""
        bad, *others = group
        good = last_pass(bad, self._folders)
        if obstacle := why_not_search(good, bad):
            self._store(bad, Finding(None, obstacle))
            return False
        assert good
        if not self.quiet:
            alike = f", and {len(others)} more that fail alike" if others else ""
            show([Text(one_line(f"blaming {bad.cell.id}{alike}"), "bold")], sys.stderr)
        found = CulpritSearch(self.project, good, bad, self.quiet, seconds=seconds).find()
        self._store(bad, found)
        shared = Finding(found.culprit, f"for {bad.cell.id}, which fails alike: {found.reason}")
        for other in others:
            if found.culprit:
                its_pass = last_pass(other, self._folders)
                if not its_pass or not has_change(its_pass, other, found.culprit):
                    continue
                if may_hold_culprit(its_pass, good, found.culprit):
                    continue
            self._store(other, shared)
        return True

    def _store(self, bad: RecordedCell, found: Finding) -> None:
        self.console_run.run.add_culprit(bad.cell.id, found.culprit, found.reason)
        del self._open[bad.cell.id]

"""What earlier runs say of the cells that are about to run: how long, and how likely to fail."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from enum import IntEnum, auto
from functools import cache
from itertools import chain
from pathlib import Path

from msgspec import Struct

from matrixkit.config.values import gitignore
from matrixkit.model.errors import MatrixkitError
from matrixkit.plan.selection import Criteria
from matrixkit.prepare.runtimes import Placement
from matrixkit.record.history import History
from matrixkit.source.git import diff_names
from matrixkit.source.listing import Listing

_PATH = re.compile(r"[\w.+@-]*[./][\w.+@/-]+")


class Risk(IntEnum):
    USUAL = auto()
    TOUCHED = auto()
    NEW = auto()
    WAS_RED = auto()


class Forecast(Struct, frozen=True):
    """A CI runner often has no history of its own, and so goes by `--timings`."""

    root: Path
    history: History
    criteria: Criteria

    def seconds(self, placement: Placement) -> float | None:
        cell_id = placement.cell.id
        own = self.history.seconds(cell_id, placement.settings.runtime_name)
        return own or (self.criteria.timings or {}).get(cell_id)

    def likely_failures(self, placements: Sequence[Placement]) -> list[Placement]:
        """List the cells at more risk than the rest: the likeliest, and then the shortest."""
        starting = [each for each in placements if each.outcome is None]
        if len(starting) < 2:
            return []
        touched = self._touched(starting)
        risks = {each.cell.id: self._risk(each.cell.id, touched) for each in starting}
        lowest = min(risks.values())
        likely = [each for each in starting if risks[each.cell.id] > lowest]
        return sorted(likely, key=lambda each: (-risks[each.cell.id], self.seconds(each) or 0))

    def _risk(self, cell_id: str, touched: set[str]) -> Risk:
        latest, timings = self.history.latest(cell_id), self.criteria.timings or {}
        if cell_id in self.criteria.red_before or (latest and latest.status.is_red):
            return Risk.WAS_RED
        is_new = latest is None and cell_id not in timings
        if is_new and (timings or self.history.has_results):
            return Risk.NEW
        return Risk.TOUCHED if cell_id in touched else Risk.USUAL

    def _touched(self, placements: Sequence[Placement]) -> set[str]:
        """Unlike `--changed`, this is only a hint, so it takes the near cases and reads no file."""
        changed = Listing(self.root, tuple(sorted(self._changed_files(placements))))
        if not changed.files:
            return set()

        @cache
        def has_match(patterns: tuple[str, ...]) -> bool:
            return any(map(gitignore(*patterns).match_file, changed.files))

        return {
            each.cell.id
            for each in placements
            if any(map(changed.under, _named_paths(each)))
            or has_match(each.settings.only_if_changed)
        }

    def _changed_files(self, placements: Sequence[Placement]) -> Sequence[str]:
        """List those of `--changed`, or else those that differ from the latest run's commit."""
        if self.criteria.changed is not None:
            return self.criteria.changed
        entries = filter(None, (self.history.latest(each.cell.id) for each in placements))
        latest = max(entries, key=lambda entry: entry.run_id, default=None)
        if not (latest and latest.stamp and latest.stamp.commit):
            return ()
        try:
            return list(diff_names(self.root, latest.stamp.commit, ignore_submodules="all"))
        except MatrixkitError:
            # The commit may be gone after a rebase.
            return ()


def _named_paths(placement: Placement) -> set[str]:
    settings = placement.settings
    words = _PATH.findall(" ".join([*chain(*settings.main_scripts), *settings.args]))
    paths = {posixpath.normpath(posixpath.join(settings.workdir, word)) for word in words}
    return {*paths, placement.cell.path or "."} - {"."}

"""Markers for runs that were asked for, so that one that leaves no record is still known."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrixkit.model.text import digest
from matrixkit.record.ids import RUN_ID

_MAX_KEPT = 200


@dataclass(frozen=True)
class Start:
    """One marker. Its name says all that is needed, as a full disk may only take an empty file."""

    path: Path

    @property
    def id(self) -> str:
        """It sorts before the id of the run's own record, and after those of all earlier runs."""
        return self.path.stem

    def is_for(self, output: Path | None) -> bool:
        return self.path.suffix == _suffix(output)

    def problem(self) -> str:
        """Return why the run could not start. Empty if it was killed, or has not got that far."""
        try:
            return self.path.read_text("utf-8", errors="replace")
        except OSError:
            return ""

    def set_problem(self, problem: str) -> None:
        with suppress(OSError):
            self.path.write_text(problem, "utf-8", errors="replace")

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class Starts:
    def __init__(self, state: Path) -> None:
        self._folder = state / "starts"

    def all(self) -> list[Start]:
        """Return the markers, oldest first."""
        try:
            names = sorted(os.listdir(self._folder))
        except OSError:
            return []
        starts = [Start(self._folder / name) for name in names]
        return [start for start in starts if RUN_ID.fullmatch(start.id)]

    def add(self, start_id: str, output: Path | None) -> Start:
        start = Start(self._folder / f"{start_id}{_suffix(output)}")
        self._folder.mkdir(exist_ok=True)
        start.path.touch()
        self.remove_before(start_id, output)
        for surplus in self.all()[:-_MAX_KEPT]:
            surplus.remove()
        return start

    def remove_before(self, run_id: str, output: Path | None) -> None:
        """Remove the markers that this run has superseded."""
        for start in self.all():
            if start.id < run_id and start.is_for(output):
                start.remove()


def _suffix(output: Path | None) -> str:
    return f".{digest(str(output))}" if output else ".runs"

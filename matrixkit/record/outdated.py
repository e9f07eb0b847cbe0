"""Tells whether a record has been followed by a run that left none."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matrixkit.record.record import read_plan
from matrixkit.record.store import RunStore, Start

_EARLIER = "this is an earlier run"


def later_run(store: RunStore, latest: Path | None) -> str | None:
    """Say what became of the project's last run, if its latest record is not of that run."""
    plan = read_plan(latest) if latest else None
    shown = plan.run_id if plan else ""
    events = {start.id: f"the last run {_describe(start)}" for start in store.starts()}
    for run_id in store.ids():
        if run_id > shown and store.folder(run_id) is None:
            events[run_id] = f"the record of the last run, {run_id}, was moved or deleted"
    last = max(events, default="")
    if last <= shown:
        return None
    return f"{_EARLIER}: {events[last]}" if plan else events[last]


def later_run_into(store: RunStore, folders: Sequence[Path]) -> str | None:
    """Say what became of a run whose `--output` was to replace one of these records."""
    for start in store.starts():
        for folder in filter(start.is_for, folders):
            plan = read_plan(folder)
            if plan and plan.run_id < start.id:
                return f"{_EARLIER}: the last run for {folder.name} {_describe(start)}"
    return None


def _describe(start: Start) -> str:
    if problem := start.problem():
        return f"could not start: {problem}"
    return "did not start: it was stopped early, or is still starting"

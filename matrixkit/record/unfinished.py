"""How the cells of a live run stand, until they have a result."""

from __future__ import annotations

import time
from collections.abc import Iterable

from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import duration
from matrixkit.record.progress import Progress, Running


def unfinished_outcomes(progress: Progress, cell_ids: Iterable[str]) -> dict[str, Outcome]:
    setting_up: dict[str | None, str] = {}
    for task in progress.tasks:
        if task.log not in progress.ended_tasks:
            setting_up |= dict.fromkeys(task.cells or (None,), f"for {task.title}")
    found = {}
    for cell_id in cell_ids:
        last = progress.cells.get(cell_id)
        if isinstance(last, Running):
            found[cell_id] = Outcome(status=Status.RUNNING, reason=_running(last))
            continue
        reason = (last and last.reason) or setting_up.get(cell_id) or setting_up.get(None)
        found[cell_id] = Outcome(status=Status.WAITING, reason=reason or "for its turn")
    return found


def _running(line: Running) -> str:
    words = [f"for {duration(int(max(0, time.time() - line.since)))}"]
    if line.devices:
        words.append(f"on {line.devices}")
    if line.attempt > 1:
        words.append(f"(attempt {line.attempt})")
    return " ".join(words)

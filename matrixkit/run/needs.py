"""Following the cells that wait for others, and saying what becomes of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from matrixkit.model.cell import Cell
from matrixkit.model.result import Outcome, Result, Status
from matrixkit.model.text import one_line


class NeedsTracker:
    def __init__(self, results: Mapping[str, Result]) -> None:
        """`results` is the run's own, which grows."""
        self._results = results
        # For each cell that waits, the needs that have no result yet.
        self._pending: dict[str, set[str]] = {}
        self._dependants: dict[str, list[tuple[Cell, bool]]] = defaultdict(list)

    def add(self, cell: Cell, needs: Sequence[str], *, is_quarantined: bool) -> None:
        """Have the cell wait. Each of its needs must still come to `settle`."""
        self._pending[cell.id] = set(needs)
        for need in needs:
            self._dependants[need].append((cell, is_quarantined))

    def settle(self, result: Result) -> Iterator[tuple[str, Outcome | None]]:
        """Yield each cell that waits no longer, with its outcome if it is not to start."""
        for cell, is_quarantined in self._dependants.pop(result.id, ()):
            if cell.id not in self._pending:
                continue
            self._pending[cell.id].remove(result.id)
            if _cancels(result, is_quarantined):
                del self._pending[cell.id]
                yield cell.id, _outcome(Status.CANCELLED, result)
            elif not self._pending[cell.id]:
                del self._pending[cell.id]
                results = (self._results[each] for each in cell.needs if each in self._results)
                skipped = next((each for each in results if not each.status.is_pass), None)
                yield cell.id, _outcome(Status.SKIPPED, skipped) if skipped else None


def _cancels(need: Result, is_quarantined: bool) -> bool:
    # A cancelled cell leaves the run without a verdict, which a quarantine is meant to prevent.
    if need.is_excused and is_quarantined:
        return False
    return not need.status.is_pass and need.status is not Status.SKIPPED


def _outcome(status: Status, need: Result) -> Outcome:
    if need.outcome.cause == "needs":
        # Name where the chain broke, and not every link of it.
        reason = f"it needs {need.id}, and in turn {need.outcome.detail}"
        return Outcome(status=status, cause="needs", reason=reason, detail=need.outcome.detail)
    ending = {Status.FAILED: "failed", Status.TIMEOUT: "timed out", Status.ERROR: "had an error"}
    detail = f"{need.id}, which {ending.get(need.status, f'was {need.status.value}')}"
    if not need.status.is_red and need.outcome.reason:
        detail += f": {one_line(need.outcome.reason, 200)}"
    reason = f"it needs {detail}"
    if need.is_excused and status is Status.CANCELLED:
        reason += " in quarantine; the run has no verdict until this cell is in quarantine too"
    return Outcome(status=status, cause="needs", reason=reason, detail=detail)

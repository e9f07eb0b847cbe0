"""Finding the pass of another cell, to compare a red one with."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matrixkit.explain.recorded_cell import RecordedCell, find_recorded_cell
from matrixkit.model.errors import UsageError


def passing_sibling(
    name: str, bad: RecordedCell, folders: Sequence[Path], where: str
) -> RecordedCell:
    """Take its result from the first of these records that has one, which must be a pass."""
    sibling = find_recorded_cell(name, folders, where)
    if sibling.cell.id == bad.cell.id:
        raise UsageError(
            f"--against-cell names {bad.cell.id} itself",
            "name another cell, or drop the option to compare with its own last pass",
        )
    if not sibling.result.status.is_pass:
        raise UsageError(
            f"{sibling.cell.id} did not pass in run {sibling.run_id}: "
            f"it is {sibling.result.status.value}",
            "name a cell that passes, or with --against a run in which this one did",
        )
    return sibling

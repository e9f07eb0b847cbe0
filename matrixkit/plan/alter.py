"""`--set` on a cell from a record, for which there is no config any more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import read_assignment
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import takes_arguments
from matrixkit.plan.resolve import Resolved


def altered(cell: Cell, assignments: Sequence[str]) -> Cell:
    layers = [read_assignment(assignment) for assignment in assignments]
    if any("runtime" in layer for layer in layers):
        raise UsageError(
            "--set runtime: a record holds a cell's settings, not the config's runtimes",
            "set what should differ, as in --set accelerator=none or --set image=NAME",
        )
    resolved = Resolved(layers, cell.matrix, _as_merged(cell.settings))
    origins = resolved.origins
    if (anywhere := next(iter(origins.values()), None)) is None:
        return cell
    resolved.values.pop("host", None)
    settings = Settings(**resolved.completed())
    if not settings.run or (settings.args and not takes_arguments(settings.run, settings.shell)):
        raise anywhere.error("the cell's run is now empty, or does not take its args", 'use "$@"')
    return replace(cell, settings=settings, defect=None if "run" in origins else cell.defect)


def _as_merged(settings: Settings) -> dict[str, Any]:
    """Return the settings as their layers left them, so that one more can be applied."""
    values = {}
    for name in msgspec.to_builtins(settings):
        value, kind = getattr(settings, name), SETTING_KINDS.get(name)
        values[name] = msgspec.to_builtins(value) if kind and kind.complete else value
    return values

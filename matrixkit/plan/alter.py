"""`--set` on a cell from a record, for which there is no config any more."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict, replace

from matrixkit.config.checks import whole_metrics, whole_quarantine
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
    start = asdict(cell.settings)
    start["metrics"] = msgspec.to_builtins(start["metrics"])
    start["quarantine"] = msgspec.to_builtins(start["quarantine"]) or {}
    resolved = Resolved(layers, cell.matrix, start)
    values, origins = resolved.values, resolved.origins
    values.pop("host", None)
    anywhere = next(iter(origins.values()), None)
    if anywhere is None:
        return cell
    values["metrics"] = whole_metrics(values.get("metrics", {}), origins.get("metrics", anywhere))
    if written := values.pop("quarantine", None):
        values["quarantine"] = whole_quarantine(written, origins.get("quarantine", anywhere))
    settings = Settings(**values)
    if not settings.run or (settings.args and not takes_arguments(settings.run, settings.shell)):
        raise anywhere.error("the cell's run is now empty, or does not take its args", 'use "$@"')
    return replace(cell, settings=settings, defect=None if "run" in origins else cell.defect)

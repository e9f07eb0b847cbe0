"""`--set` on a cell from a record, for which there is no config any more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import SCRIPTS, read_assignment
from matrixkit.config.templates import cell_values
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.plan.discover import discovered_in_record
from matrixkit.plan.resolve import Resolved, Validator


def altered(cell: Cell, assignments: Sequence[str], validator: Validator) -> Cell:
    """Apply `--set`, with the defaults and checks that a cell from the config gets."""
    if not assignments:
        return cell
    layers = [read_assignment(assignment) for assignment in assignments]
    if any("runtime" in layer for layer in layers):
        raise UsageError(
            "--set runtime: a record holds a cell's settings, not the config's runtimes",
            "set what should differ, as in --set accelerator=none or --set image=NAME",
        )
    recorded = _as_merged(cell.settings)
    runtime = recorded.pop("runtime", None)
    found = discovered_in_record(cell, validator.source)
    if found:
        recorded["workdir"] = cell.settings.workdir
    if found and found.script:
        # Discovery gave it, and gives it again from whichever workdir the cell now has.
        del recorded["run"]
    resolved = Resolved(layers, cell_values(cell.matrix, cell.path), recorded)
    settings = validator.settings(cell.id, resolved, runtime, found, resolved.origin("run"))
    is_written = any(name in resolved.values for name in SCRIPTS)
    has_new_script = is_written and settings.main_scripts != cell.settings.main_scripts
    return replace(cell, settings=settings, defect=None if has_new_script else cell.defect)


def _as_merged(settings: Settings) -> dict[str, Any]:
    """Return the settings as their layers left them, so that one more can be applied."""
    names = list(msgspec.to_builtins(settings))
    if options := settings.backend_options:
        # A record leaves out `devices: 1`, which the back end's default must not replace.
        names += options.defaults({name: getattr(settings, name) for name in names})
    values = {}
    for name in names:
        value, kind = getattr(settings, name), SETTING_KINDS.get(name)
        values[name] = msgspec.to_builtins(value) if kind and kind.complete else value
    return values

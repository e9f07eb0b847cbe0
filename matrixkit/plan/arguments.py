"""The arguments after `--`, which one run appends to its cells' own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import step_arguments, takes_arguments


def with_arguments(cell: Cell, arguments: Sequence[str]) -> Cell:
    """Append them as they were typed. Unlike `args` in a config, they are no templates."""
    if not arguments:
        return cell
    for word in arguments:
        if re.search("[\ud800-\udfff]", word):
            raise UsageError(f"the argument {word!a} is not valid text", "write it in UTF-8")
    variants = [replace(each, args=(*each.args, *arguments)) for each in cell.variants]
    for settings in variants:
        if settings.skip is None:
            _check(cell.id, settings)
    return replace(cell, settings=variants[0], fallbacks=tuple(variants[1:]))


def _check(cell_id: str, settings: Settings) -> None:
    named = "@args" if settings.shell == "pwsh" else '"$@"'
    if settings.steps and not any(step_arguments(settings.steps, settings.shell, settings.args)):
        raise UsageError(
            f"{cell_id} cannot take the arguments after --: none of its steps names them",
            f"write {named} in each step where the arguments belong",
        )
    if settings.run and not takes_arguments(settings.run, settings.shell):
        raise UsageError(
            f"{cell_id} cannot take the arguments after --: its run is not one simple command",
            f"write {named} in run where the arguments belong",
        )

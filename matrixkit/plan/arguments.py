"""The arguments after `--`, which one run appends to its cells' own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import step_arguments, takes_arguments

# Thousands of cells may ask the same question.
_takes_arguments = lru_cache(maxsize=256)(takes_arguments)


def with_arguments(cell: Cell, arguments: Sequence[str]) -> Cell:
    """Append them as they were typed. Unlike `args` in a config, they are no templates."""
    if not arguments:
        return cell
    for word in arguments:
        if re.search("[\ud800-\udfff]", word):
            raise UsageError(f"the argument {word!a} is not valid text", "write it in UTF-8")
    variants = [replace(each, args=(*each.args, *arguments)) for each in cell.variants]
    for settings in variants:
        if settings.skip is None and (obstacle := why_no_arguments(settings)):
            problem, fix = obstacle
            raise UsageError(f"{cell.id} cannot take the arguments after --: {problem}", fix)
    return replace(cell, settings=variants[0], fallbacks=tuple(variants[1:]))


def why_no_arguments(settings: Settings) -> tuple[str, str] | None:
    """Say why its scripts cannot take its `args`, and how to fix that."""
    named = "@args" if settings.shell == "pwsh" else '"$@"'
    if settings.steps and not any(step_arguments(settings.steps, settings.shell, settings.args)):
        fix = f"write {named} in each step where the arguments belong"
        return "none of its steps takes them", fix
    if settings.run and not _takes_arguments(settings.run, settings.shell):
        fix = f"write {named} in run where the arguments belong"
        return "its run is not one simple command", fix
    return None

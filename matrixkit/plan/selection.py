"""The cells that one invocation is about."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.model.cell import Cell
from matrixkit.plan import patterns
from matrixkit.plan.project import Project


@dataclass(frozen=True)
class Criteria:
    patterns: Sequence[str] = ()
    runtime: str | None = None
    assignments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    cells: tuple[Cell, ...]
    runtime: str | None = None
    assignments: tuple[str, ...] = ()


def select(project: Project, criteria: Criteria, among: Sequence[str] | None = None) -> Selection:
    """`among` are the cells that Nox has already chosen."""
    known = dict.fromkeys(project.cells if among is None else among)
    named = patterns.select(criteria.patterns, known) if criteria.patterns else known
    ids = [each for each in known if each in named]
    cells = project.altered(ids, criteria.assignments, criteria.runtime)
    return Selection(tuple(cells), criteria.runtime, criteria.assignments)

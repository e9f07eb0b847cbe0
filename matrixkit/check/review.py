"""Checking a project's cells."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from matrixkit.check.findings import Finding, Place, Problem, Rule
from matrixkit.check.nested import never_run
from matrixkit.check.places import Places
from matrixkit.check.settings import SettingsCheck
from matrixkit.check.texts import Texts
from matrixkit.check.verdicts import Examiner
from matrixkit.model.cell import Cell
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project


@dataclass(frozen=True)
class Review:
    findings: tuple[Finding, ...]
    silenced: int
    # What could not be judged, and why.
    unread: tuple[tuple[Place, str], ...]


def review(project: Project, chosen: Collection[str], today: str) -> Review:
    """Skipped cells have no findings, but the scripts that they call count as run."""
    texts = Texts(project.source)
    places = Places(project, texts)
    of_settings = SettingsCheck(project, texts, today)
    found: list[tuple[Cell, Settings, Problem]] = []
    unread: dict[tuple[Place, str], None] = {}
    reached: set[str] = set()
    followed: dict[str, Cell] = {}
    for cell in project.cells.values():
        for settings in cell.variants:
            verdict = Examiner(cell, settings, texts).verdict()
            reached |= verdict.reached
            if cell.id not in chosen or settings.skip is not None:
                continue
            problems = [*verdict.problems, *of_settings.problems(cell, settings)]
            found += [(cell, settings, problem) for problem in problems]
            unread |= {(places.locate(at, cell, settings), why): None for at, why in verdict.unread}
            if cell.defect or not verdict.has_blind_spot:
                followed[cell.id] = cell
    nested = never_run(project, followed.values(), reached)
    found += [(cell, cell.settings, problem) for cell, problem in nested]
    return Review(*_gathered(found, places), tuple(unread))


def _gathered(
    found: list[tuple[Cell, Settings, Problem]], places: Places
) -> tuple[tuple[Finding, ...], int]:
    cells: dict[Finding, dict[str, None]] = {}
    silenced = set()
    for cell, settings, problem in found:
        place = places.locate(problem.where, cell, settings)
        finding = Finding(problem.rule, place, problem.what, problem.why, problem.fix, ())
        if places.is_silenced(problem.rule, place, cell):
            silenced.add(finding)
            continue
        ids = cells.setdefault(finding, {})
        # The cell above such a script may be perfectly sound.
        if problem.rule is not Rule.NEVER_RUN:
            ids[cell.id] = None
    findings = [replace(finding, cells=tuple(ids)) for finding, ids in cells.items()]
    findings.sort(key=lambda each: (each.place.file, each.place.line or 0))
    return tuple(findings), len(silenced)

"""Checking a project's cells."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from matrixkit.check.analyzer import Analyzer
from matrixkit.check.findings import Finding, Location, Problem, Rule
from matrixkit.check.locator import Locator
from matrixkit.check.settings import SettingsCheck
from matrixkit.check.source_reader import SourceReader
from matrixkit.config.values import gitignore
from matrixkit.model.cell import Cell
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project


@dataclass(frozen=True)
class Review:
    findings: tuple[Finding, ...]
    silenced: int
    # What could not be judged, and why.
    unread: tuple[tuple[Location, str], ...]


def review(project: Project, chosen: Collection[str], today: str) -> Review:
    """Check the chosen cells. A skipped one has no findings, but its scripts count as run."""
    reader = SourceReader(project.source)
    locator = Locator(project, reader)
    settings_check = SettingsCheck(project, reader, today)
    found: list[tuple[Cell, Settings, Problem]] = []
    unread: dict[tuple[Location, str], None] = {}
    reached: set[str] = set()
    followed: dict[str, Cell] = {}
    for cell in project.cells.values():
        for settings in cell.variants:
            analysis = Analyzer(cell, settings, reader).analyze()
            reached |= analysis.reached
            if cell.id not in chosen or settings.skip is not None:
                continue
            problems = [*analysis.problems, *settings_check.problems(cell, settings)]
            found += [(cell, settings, problem) for problem in problems]
            unread |= {
                (locator.locate(at, cell, settings), why): None for at, why in analysis.unread
            }
            if cell.defect or not analysis.has_blind_spot:
                followed[cell.id] = cell
    for path in reader.not_utf8:
        if path.endswith((".sh", ".py")):
            unread[Location(path), "it is not UTF-8 text"] = None
    nested = _never_run(project, followed.values(), reached)
    found += [(cell, cell.settings, problem) for cell, problem in nested]
    return Review(*_group_by_finding(found, locator), tuple(unread))


def _group_by_finding(
    found: list[tuple[Cell, Settings, Problem]], locator: Locator
) -> tuple[tuple[Finding, ...], int]:
    cells: dict[Finding, dict[str, None]] = {}
    silenced = set()
    for cell, settings, problem in found:
        place = locator.locate(problem.where, cell, settings)
        finding = Finding(problem.rule, place, problem.what, problem.why, problem.fix, ())
        if locator.is_silenced(problem.rule, place, cell):
            silenced.add(finding)
            continue
        ids = cells.setdefault(finding, {})
        # The cell above such a script may be perfectly sound.
        if problem.rule is not Rule.NEVER_RUN:
            ids[cell.id] = None
    findings = [replace(finding, cells=tuple(ids)) for finding, ids in cells.items()]
    findings.sort(key=lambda each: (each.place.file, each.place.line or 0))
    return tuple(findings), len(silenced)


def _never_run(
    project: Project, followed: Collection[Cell], reached: Collection[str]
) -> Iterator[tuple[Cell, Problem]]:
    """Find scripts that look like a suite's own but are never run, each with the cell above it.

    `followed` are the cells whose every call could be followed.
    """
    own_folders = {cell.path for cell in project.cells.values()}
    for suite in project.config.suites:
        discovery = suite.discovery
        if discovery is None or discovery.script is None:
            continue
        above: dict[str | None, list[Cell]] = {}
        for cell in followed:
            if cell.suite == suite.name:
                above.setdefault(cell.path, []).append(cell)
        excluded = gitignore(*discovery.exclude)
        for path in project.source.files:
            folder = path.removesuffix(f"/{discovery.script}")
            if folder == path or path in reached or folder in own_folders:
                continue
            while folder and folder not in own_folders:
                folder = posixpath.dirname(folder)
            if not excluded.match_file(posixpath.relpath(path, discovery.root)):
                yield from ((cell, _never_run_problem(path)) for cell in above.get(folder, ()))


def _never_run_problem(path: str) -> Problem:
    return Problem(
        Rule.NEVER_RUN,
        Location(path),
        "nothing runs this script",
        "it looks like a test, but lies deeper than discovery looks, and no script calls it",
        "call it from the script above it, add its folder to discover's dirs, or exclude it there",
    )

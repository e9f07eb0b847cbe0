"""Scripts that look like a suite's own, lie below one of its cells, and are run by nothing."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator

from pathspec import GitIgnoreSpec

from matrixkit.check.findings import Place, Problem, Rule
from matrixkit.model.cell import Cell
from matrixkit.plan.project import Project


def never_run(
    project: Project, examined: Collection[Cell], reached: Collection[str]
) -> Iterator[tuple[Cell, Problem]]:
    """Each with the cell above it. `examined` are the cells whose every call could be followed."""
    own_folders = {cell.path for cell in project.cells.values()}
    for suite in project.config.suites:
        discovery = suite.discovery
        if discovery is None or discovery.script is None:
            continue
        above: dict[str | None, list[Cell]] = {}
        for cell in examined:
            if cell.suite == suite.name:
                above.setdefault(cell.path, []).append(cell)
        excluded = GitIgnoreSpec.from_lines(discovery.exclude)
        for path in project.source.files:
            folder = path.removesuffix(f"/{discovery.script}")
            if folder == path or path in reached or folder in own_folders:
                continue
            while folder and folder not in own_folders:
                folder = posixpath.dirname(folder)
            if not excluded.match_file(posixpath.relpath(path, discovery.root)):
                yield from ((cell, _problem(path)) for cell in above.get(folder, ()))


def _problem(path: str) -> Problem:
    return Problem(
        Rule.NEVER_RUN,
        Place(path),
        "nothing runs this script",
        "it looks like a test, but lies deeper than discovery looks, and no script calls it",
        "call it from the script above it, add its folder to discover's dirs, or exclude it there",
    )

"""Checking a project's cells, and reporting each problem once, at its file and line."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from matrixkit.check.analyzer import Analyzer
from matrixkit.check.findings import Finding, Location, Place, Problem, Rule, ScriptRef, SettingRef
from matrixkit.check.scripts import find_line
from matrixkit.check.settings import SettingsCheck
from matrixkit.check.source_reader import SourceReader
from matrixkit.config import values
from matrixkit.config.document import Node
from matrixkit.config.layer import Layer
from matrixkit.config.parser import lines_of, read_text
from matrixkit.config.values import gitignore
from matrixkit.model.cell import Cell
from matrixkit.model.errors import suggest
from matrixkit.model.settings import Settings
from matrixkit.model.syntax import Site
from matrixkit.plan import patterns
from matrixkit.plan.project import Project

_IGNORE_COMMENT = re.compile(r"#\s*matrixkit:\s*ignore\[([^\]]*)\]")
# In such a block of YAML, each line of the text is a line of the file.
_STARTS_LITERAL_BLOCK = re.compile(r"[:-]\s+(?:&\S+\s+)?\|[-+\d]*\s*(?:#.*)?$")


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


class Locator:
    """Finds a problem's file and line, and whether it has been silenced there."""

    def __init__(self, project: Project, reader: SourceReader) -> None:
        self._project = project
        self._reader = reader
        self._config_lines = lines_of(read_text(project.root / project.config_name))
        self._suites = {suite.name: suite for suite in project.config.suites}
        self._ignored = set(_ignored(project))

    def locate(self, where: Place, cell: Cell, settings: Settings) -> Location:
        if isinstance(where, Location):
            return where
        if isinstance(where, Site):
            assert where.source.path
            return Location(where.source.path, where.line)
        named = self._project.planner.named_layers(structs.replace(cell, settings=settings))
        layers = [layer for _, layer in reversed(named)]
        if isinstance(where, ScriptRef):
            line = self._line_in_script(where, layers)
        else:
            line = self._line_in_setting(where, layers)
        return Location(self._project.config_name, line or _line_of(self._suites[cell.suite].node))

    def _line_in_setting(self, ref: SettingRef, layers: Sequence[Layer]) -> int | None:
        starts = [_line_of(layer[ref.setting].node) for layer in layers if ref.setting in layer]
        for start in starts:
            if line := self._line_with(ref.item, start):
                return line
        return starts[0] if starts else None

    def _line_in_script(self, ref: ScriptRef, layers: Sequence[Layer]) -> int | None:
        found = find_line(ref, layers)
        if found is None:
            return None
        command, index = found
        start = _line_of(command)
        if ref.line and _STARTS_LITERAL_BLOCK.search(self._config_lines[start - 1]):
            return start + 1 + index
        return self._line_with(ref.line, start) or start

    def _line_with(self, text: str | None, start: int) -> int | None:
        """Find the text in the block that starts at that line."""
        lines = self._config_lines
        numbers = range(start, _end_of_block(lines, start) + 1)
        return next((number for number in numbers if text and text in lines[number - 1]), None)

    def is_silenced(self, rule: Rule, place: Location, cell: Cell) -> bool:
        if (cell.id, rule) in self._ignored:
            return True
        lines = self._lines(place.file)
        if place.line is not None:
            start = end = place.line - 1
            while start > 0 and lines[start - 1].lstrip().startswith("#"):
                start -= 1
            while end < len(lines) - 1 and lines[end].endswith("\\"):
                end += 1
            lines = lines[start : end + 1]
        named = ",".join(_IGNORE_COMMENT.findall("\n".join(lines)))
        return rule.value in named.replace(",", " ").split()

    def _lines(self, path: str) -> list[str]:
        if path == self._project.config_name:
            return self._config_lines
        return (self._reader.on_disk(path) or "").split("\n")


def _line_of(node: Node) -> int:
    return int(node.where.rpartition(":")[2])


def _end_of_block(lines: list[str], start: int) -> int:
    """Find the last line that is indented at least as far as the given one."""

    def indent(line: str) -> int:
        return len(line) - len(line.lstrip())

    end = min(start, len(lines))
    while end < len(lines):
        if lines[end].strip() and indent(lines[end]) < indent(lines[start - 1]):
            break
        end += 1
    return end


def _ignored(project: Project) -> Iterator[tuple[str, Rule]]:
    known = [rule.value for rule in Rule]
    for ignore in project.config.ignores:
        pattern = ignore.pattern
        if not (ids := patterns.matches(pattern.text, project.cells)):
            fix = patterns.nearest(pattern.text, project.cells)
            raise pattern.error(f"check.ignore: {pattern.text!r} matches no cell", fix)
        if not ignore.rules:
            raise pattern.error("check.ignore names no rule here", suggest("", known))
        for node in ignore.rules:
            rule = Rule(values.one_of(*known)(node))
            yield from ((cell_id, rule) for cell_id in ids)

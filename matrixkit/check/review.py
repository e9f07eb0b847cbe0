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
from matrixkit.check.simulation_cache import SimulationCache
from matrixkit.check.source_reader import SourceReader
from matrixkit.config import values
from matrixkit.config.document import Node, file_and_line
from matrixkit.config.layer import Layer
from matrixkit.config.parser import lines_of, read_text
from matrixkit.config.templates import scalars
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
    simulations = SimulationCache()
    found: list[tuple[Cell, Settings, Problem]] = []
    unread: dict[tuple[Location, str], None] = {}
    reached: set[str] = set()
    followed: dict[str, Cell] = {}
    for cell in project.cells.values():
        for settings in cell.variants:
            analysis = Analyzer(cell, settings, reader, simulations).analyze()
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
        main_text = read_text(project.root / project.config_name)
        self._config_lines = {project.config_name: lines_of(main_text)}
        for included in project.config.included:
            if isinstance(included.origin, str):
                self._config_lines[included.origin] = lines_of(included.text)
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
            found = self._in_script(where, layers)
        else:
            found = self._in_setting(where, layers)
        return found or Location(*_start_of(self._suites[cell.suite].node))

    def _in_setting(self, ref: SettingRef, layers: Sequence[Layer]) -> Location | None:
        nodes = [layer[ref.setting].node for layer in layers if ref.setting in layer]
        for node in nodes:
            if found := self._line_with(ref.item, node):
                return found
        return Location(*_start_of(nodes[0])) if nodes else None

    def _in_script(self, ref: ScriptRef, layers: Sequence[Layer]) -> Location | None:
        found = find_line(ref, layers)
        if found is None:
            return None
        command, index = found
        file, start = _start_of(command)
        is_block = _STARTS_LITERAL_BLOCK.search(self._config_lines[file][start - 1])
        if ref.line and is_block and _has_own_line(command):
            return Location(file, start + 1 + index)
        return self._line_with(ref.line, command) or Location(file, start)

    def _line_with(self, text: str | None, node: Node) -> Location | None:
        """Find the text in the block that starts at that node."""
        if not text:
            return None
        file, start = _start_of(node)
        if not _has_own_line(node):
            return Location(file, start) if any(text in s.text for s in scalars(node)) else None
        lines = self._config_lines[file]
        numbers = range(start, _end_of_block(lines, start) + 1)
        return next((Location(file, n) for n in numbers if text in lines[n - 1]), None)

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
        if path in self._config_lines:
            return self._config_lines[path]
        return (self._reader.on_disk(path) or "").split("\n")


def _start_of(node: Node) -> tuple[str, int]:
    """Return its file and line. For what a command printed, that is where the command is."""
    found = file_and_line(node.where)
    assert found
    return found


def _has_own_line(node: Node) -> bool:
    """Whether its place is a plain `file:line`, and not in a command's output."""
    return not node.where.endswith(")")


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

"""From a problem to a file and line, and whether it has been silenced there."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from matrixkit.check.findings import Location, Rule, SettingRef
from matrixkit.check.source_reader import SourceReader
from matrixkit.check.syntax import Site
from matrixkit.config import values
from matrixkit.config.document import Node
from matrixkit.config.parser import lines_of, read_text
from matrixkit.model.cell import Cell
from matrixkit.model.errors import suggest
from matrixkit.model.settings import Settings
from matrixkit.plan import patterns
from matrixkit.plan.project import Project

_COMMENT = re.compile(r"#\s*matrixkit:\s*ignore\[([^\]]*)\]")


class Locator:
    def __init__(self, project: Project, reader: SourceReader) -> None:
        self._project = project
        self._reader = reader
        self._config_lines = lines_of(read_text(project.root / project.config_name))
        self._suites = {suite.name: suite for suite in project.config.suites}
        self._ignored = set(_ignored(project))

    def locate(
        self, where: Location | Site | SettingRef, cell: Cell, settings: Settings
    ) -> Location:
        if isinstance(where, Location):
            return where
        if isinstance(where, SettingRef):
            names, text = [where.setting], where.item
        elif where.source.path:
            return Location(where.source.path, where.line)
        else:
            names = ["run", "setup", "preflight"]
            line = "".join(where.source.text.split("\n")[where.line - 1 : where.line])
            text = line.strip().removesuffix(' "$@"')
        layers = self._project.planner.named_layers(replace(cell, settings=settings))[::-1]
        nodes = [layer[name].node for name in names for _, layer in layers if name in layer]
        starts = [_line_of(node) for node in nodes or [self._suites[cell.suite].node]]
        lines = self._config_lines
        for start in starts if text else ():
            for number in range(start, _end_of_block(lines, start) + 1):
                if text and text in lines[number - 1]:
                    return Location(self._project.config_name, number)
        return Location(self._project.config_name, starts[0])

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
        named = ",".join(_COMMENT.findall("\n".join(lines)))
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

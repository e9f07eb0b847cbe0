"""Which cells a change can affect. When in doubt, a cell is selected."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain, filterfalse
from typing import TYPE_CHECKING, NamedTuple

from matrixkit.config.lock import LOCK_FILE
from matrixkit.config.values import gitignore
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.plan.builds import build_paths
from matrixkit.plan.discover import discover
from matrixkit.plan.project import Project
from matrixkit.source.listing import Listing

if TYPE_CHECKING:
    from matrixkit.plan.include_changes import IncludeChanges
    from matrixkit.plan.uses import Uses


class _BuildChanges(NamedTuple):
    paths: Sequence[str] = ()
    # A changed file among them, and one that a link among them leads to.
    changed: str | None = None
    linked: str | None = None


class Changes:
    def __init__(self, project: Project, paths: Sequence[str], ref: str | None = None) -> None:
        """`paths` are those that differ from the merge base with `ref`."""
        self._source = source = project.source
        # git names a changed submodule, not its files.
        inside = [file for path in paths if path in source.folders for file in source.under(path)]
        self._changed = Listing(source.root, tuple(sorted({*paths, *inside})))
        self._for_all = (project.config_name, LOCK_FILE)
        self._owned = _discovered_paths(project, paths)
        self._includes = self._include_changes(project, ref) if project.config.includes else None
        self._shared = next(filter(self._is_shared, self._changed.files), None)
        self._first_reached = cache(self._find_reached)
        self._first_match = cache(self._find_match)
        self._inputs = cache(source.matching)
        self._builds: dict[tuple[str, str], _BuildChanges] = {}

    def reason(self, cell: Cell) -> str | None:
        """Say why the cell is affected, if it is."""
        if self._changed_config:
            return f"{self._changed_config} changed"
        if self._includes and (reason := self._includes.reason(cell.suite)):
            return reason
        if cell.path and (path := self._first_under(cell.path)):
            return f"{path} changed, which is its own"
        for settings in cell.variants:
            if path := self._build(settings).changed:
                return f"{path} changed, from which its image is built"
            for step in settings.setup:
                if step.inputs and (path := self._first_reached(step.inputs)):
                    return f"{path} changed, an input of its set-up"
        for patterns in dict.fromkeys(settings.only_if_changed for settings in cell.variants):
            if patterns and (path := self._first_match(patterns)):
                return f"{path} changed, which only_if_changed matches"
            if not patterns and self._shared:
                return f"{self._shared} changed, which any cell may use"
        # Last, as finding the links takes a look at every file.
        links = tuple(self._link_paths.under(cell.path)) if cell.path else ()
        if links and (path := self._first_reached(links)):
            return f"{path} changed, to which {cell.path} holds a link"
        for settings in cell.variants:
            if path := self._build(settings).linked:
                return f"{path} changed, to which {settings.build} holds a link"
        return self._use_of_a_change(cell) if self._changed.files else None

    def _build(self, settings: Settings) -> _BuildChanges:
        if (build := settings.image_build) is None:
            return _BuildChanges()
        key = (build.dir, build.dockerfile)
        if key not in self._builds:
            paths = build_paths(build, self._with_deleted)
            changed = next(filter(None, map(self._first_under, paths)), None)
            links = tuple(link for path in paths for link in self._link_paths.under(path))
            linked = self._first_reached(links) if links else None
            self._builds[key] = _BuildChanges(paths, changed, linked)
        return self._builds[key]

    def _is_shared(self, path: str) -> bool:
        if self._includes and path in self._includes.suite_files:
            return False
        return self._owned.isdisjoint(_with_parents(path))

    def _include_changes(self, project: Project, ref: str | None) -> IncludeChanges:
        from matrixkit.plan.include_changes import IncludeChanges

        return IncludeChanges(project, self._changed, self._with_deleted, self._links, ref)

    def _use_of_a_change(self, cell: Cell) -> str | None:
        """Find a changed file that the cell names, even if it is another cell's own."""
        for settings in cell.variants:
            if path := self._uses.changed_golden(settings):
                return f"{path} changed, which has its golden values"
            named = self._uses.named(cell, settings)
            if patterns := settings.only_if_changed:
                # The user has said what else counts, and by `!` what never does.
                changed = self._uses.changed_in(named)
                is_excepted = gitignore(*_exceptions(patterns)).match_file
                path = next((each for each in changed if not is_excepted(each)), None)
            else:
                for folder in sorted(self._owned.intersection(_with_parents(cell.path or "."))):
                    if path := self._first_under(folder):
                        return f"{path} changed, in the example {folder} that holds it"
                own = filter(None, (cell.path, *self._build(settings).paths))
                inputs = [self._inputs(step.inputs) for step in settings.setup if step.inputs]
                starts = chain(named, own, *inputs)
                path = self._uses.changed_behind(starts, settings.workdir)
            if path:
                return f"{path} changed, which its settings or scripts name"
        return None

    @cached_property
    def _uses(self) -> Uses:
        from matrixkit.plan.uses import Uses

        return Uses(self._with_deleted, self._links, self._changed.file_set)

    @cached_property
    def _changed_config(self) -> str | None:
        links = tuple(name for name in self._for_all if os.path.islink(self._source.root / name))
        changed = next((name for name in self._for_all if name in self._changed.file_set), None)
        return changed or (self._first_reached(links) if links else None)

    def _first_under(self, path: str) -> str | None:
        changed = self._changed.under(path)
        return changed[0] if changed else None

    def _find_reached(self, globs: tuple[str, ...]) -> str | None:
        reached = self._with_deleted.reached_by(globs, self._links)
        return next((path for path in reached if path in self._changed.file_set), None)

    @cached_property
    def _with_deleted(self) -> Listing:
        return Listing(self._source.root, (*self._source.files, *self._changed.files))

    @cached_property
    def _links(self) -> dict[str, str]:
        paths = {name: f"{self._source.root}/{name}" for name in self._source.files}
        return {name: os.readlink(path) for name, path in paths.items() if os.path.islink(path)}

    @cached_property
    def _link_paths(self) -> Listing:
        return Listing(self._source.root, tuple(self._links))

    def _find_match(self, patterns: tuple[str, ...]) -> str | None:
        # Exceptions alone mean "all but these". A `*` before them would outrank `!folder/`.
        if all(pattern.startswith("!") for pattern in patterns):
            is_excepted = gitignore(*_exceptions(patterns)).match_file
            return next(filterfalse(is_excepted, self._changed.files), None)
        return next(filter(_matcher(patterns), self._changed.files), None)


def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Match as git does, and also let a folder's pattern outrank an earlier `!` pattern."""
    from pathspec import PathSpec

    as_in_git = gitignore(*patterns)
    # For git, `!*` is about the file itself, and so wins over a later `/src/`.
    last_wins = PathSpec(as_in_git.patterns)
    return lambda path: as_in_git.match_file(path) or last_wins.match_file(path)


def _exceptions(patterns: tuple[str, ...]) -> list[str]:
    return [each[1:] for each in patterns if each.startswith("!")]


def _with_parents(path: str) -> Iterator[str]:
    while path not in ("", "."):
        yield path
        path = posixpath.dirname(path)
    yield "."


def _discovered_paths(project: Project, changed: Sequence[str]) -> set[str]:
    """Find the paths of all discovered cells, deleted ones too, as those were not shared."""
    source = project.source
    deleted = {path for path in changed if path not in source.folders} - source.file_set
    found = {cell.path for cell in project.cells.values() if cell.path}
    before = Listing(source.root, tuple(sorted({*source.files, *deleted})), source.empty_folders)
    for suite in project.config.suites:
        if deleted and suite.discovery:
            with suppress(UsageError):
                found.update(each.path for each in discover(suite.discovery, before))
    return found

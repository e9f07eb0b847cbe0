"""Which changed files a cell uses by name, beyond its own folder."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from matrixkit.model.cell import Cell
from matrixkit.model.settings import Settings
from matrixkit.plan.references import References
from matrixkit.source.listing import Listing

# With no path to go by, these look through the whole folder that they run in.
_SEARCHING = re.compile(r"(?<![\w./-])(pytest|py\.test|unittest|make|tox|nox|ctest)(?![\w./-])(.*)")


class Uses:
    def __init__(self, source: Listing, links: Mapping[str, str], changed: frozenset[str]) -> None:
        """`source` has the deleted files too."""
        self._source = source
        self._changed = changed
        self._references = References(source, links)
        self._in_file = cache(self._references.in_file)
        # For each working folder, the paths from which no change can be reached.
        self._unaffected: dict[str, set[str]] = defaultdict(set)
        self._first_reached = cache(self._search)

    def named(self, cell: Cell, settings: Settings) -> list[str]:
        """List the paths that the cell's settings name."""
        variables = {**settings.env, **cell.variables}
        workdir = settings.workdir
        found = set(self._references.path(workdir)) - {"."}
        for text in (*settings.run, *settings.args):
            found |= self._references.in_command(text, workdir, variables)
        # Only a script without a folder of its own means all of the project by `.`.
        if cell.path or workdir != "." or settings.only_if_changed:
            found -= {"."}
        elif any(map(self._searches_all, settings.run)) and not settings.args:
            found.add(".")
        steps = [text for step in settings.setup for text in (*step.run, *step.env.values())]
        for text in (*steps, *settings.preflight, *variables.values()):
            # `pip install .` and `PYTHONPATH=.` are about the package, not the examples.
            found |= self._references.in_command(text, workdir, variables) - {"."}
        for path in self._mounted(settings):
            found.update(self._references.path(path))
        return sorted(found)

    def changed_in(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            yield from (file for file in self._source.under(path) if file in self._changed)

    def changed_behind(self, paths: Iterable[str], workdir: str) -> str | None:
        """Find a changed file among these paths, those that their files name, and so on."""
        for path in paths:
            if changed := self._first_reached(path, workdir):
                return changed
        return None

    def _search(self, start: str, workdir: str) -> str | None:
        unaffected = self._unaffected[workdir]
        seen, waiting = {start}, [start]
        while waiting:
            path = waiting.pop()
            if path in self._changed:
                return path
            if path in self._source.file_set:
                # A library is read once, and not again for each folder that a cell runs in.
                is_library = not path.endswith(".sh") and not path.startswith(f"{workdir}/")
                following = self._in_file(path, "." if is_library else workdir)
            else:
                following = set(self._source.under(path))
            new = following - seen - unaffected
            seen |= new
            waiting += sorted(new)
        unaffected |= seen
        return None

    def _searches_all(self, script: str) -> bool:
        for tool, rest in _SEARCHING.findall(script):
            is_given_paths = self._references.in_command(rest, ".", {}) - {"."}
            if not is_given_paths or tool not in ("pytest", "py.test"):
                return True
        return False

    def _mounted(self, settings: Settings) -> Iterator[str]:
        root = self._source.root
        mounts = [*settings.mounts, *(mount for step in settings.setup for mount in step.mounts)]
        sources = [mount.source for mount in mounts]
        sources += [str(volume).split(":")[0] for volume in settings.docker.get("volumes") or ()]
        for source in sources:
            path = (root / os.path.expanduser(source)).resolve()
            if root.is_relative_to(path):
                yield "."
            elif path.is_relative_to(root):
                yield path.relative_to(root).as_posix()

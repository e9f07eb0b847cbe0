"""What has to be known of a uv project, to install its dependencies without its source."""

from __future__ import annotations

import posixpath
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from matrixkit.model import requirements
from matrixkit.prepare.packages.targets import ancestors, project_folder, pyproject_in
from matrixkit.source.index import SourceTexts


class UvProject:
    """The project that uv finds from a folder, and the rest of its workspace."""

    def __init__(self, folder: str, source: SourceTexts) -> None:
        root = project_folder(folder, source) or "."
        self._own = _read(source.text(pyproject_in(root)))
        self._members = [self._own]
        for above in ancestors(root):
            if _at(_read(source.text(pyproject_in(above))), "tool", "uv", "workspace"):
                root = above
                self._members = list(_projects_under(root, source))
                break
        self._has_lock = posixpath.normpath(f"{root}/uv.lock") in source.files

    @property
    def is_built(self) -> bool:
        """Whether uv installs some of the source itself."""
        is_package = self._any("build-system") or self._any("tool", "uv", "package")
        return is_package or len(self._members) > 1

    def needs_source(self, *, locks_again: bool) -> bool:
        """Whether uv reads more than the project's own files, to learn its dependencies."""
        dynamic = str([_at(member, "project", "dynamic") for member in self._members])
        if "dependencies" in dynamic or ("version" in dynamic and locks_again):
            return True
        if "version" in dynamic and not self._has_lock:
            return True
        return any(word in str(self._members) for word in ("'path':", "find-links", "file:"))

    def requirements(self) -> Iterator[str]:
        """Yield the limits that it sets on versions, in the form of constraints."""
        listed = _at(self._own, "project", "dependencies")
        for text in listed if isinstance(listed, list) else ():
            with suppress(ValueError, TypeError):
                parsed = requirements.parse(text)
                if parsed.specifier:
                    marker = f"; {parsed.marker}" if parsed.marker else ""
                    yield f"{parsed.name}{parsed.specifier}{marker}"

    def _any(self, *keys: str) -> bool:
        return any(_at(member, *keys) for member in self._members)


def _projects_under(root: str, source: SourceTexts) -> Iterator[dict[str, Any]]:
    for path in source.files:
        folder, name = posixpath.split(path)
        if name == "pyproject.toml" and root in ancestors(folder or "."):
            yield _read(source.text(path))


def _read(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # What is wrong with the file is for uv to say.
    with suppress(ValueError):
        return tomllib.loads(text.removeprefix("\ufeff"))
    return {}


def _at(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table

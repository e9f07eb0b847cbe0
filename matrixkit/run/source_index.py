"""A cell's frozen source by path, for the checks that read some of it."""

from __future__ import annotations

import posixpath
from functools import cached_property

from matrixkit.prepare.recipe import Recipe
from matrixkit.source.frozen import File, Files

_LARGEST_TEXT = 1 << 18


class SourceIndex:
    def __init__(self, source: Files) -> None:
        self.source = source
        self.files: dict[str, File] = {file.path: file for file in source.files}

    @cached_property
    def folders(self) -> frozenset[str]:
        return frozenset(self.source.folders)

    def text(self, path: str) -> str:
        """Empty for a file that is absent, or too large to be a script."""
        file = self.files.get(path)
        if file and file.link:
            file = self.files.get(posixpath.normpath(f"{path}/../{file.link}"))
        if file is None or file.size > _LARGEST_TEXT:
            return ""
        return b"".join(self.source.content(file)).decode(errors="replace")


# A run has one source, or a few with `ref`. Looking one up must not hash all of its files.
_recent: list[SourceIndex] = []


def source_index(recipe: Recipe) -> SourceIndex:
    source = recipe.source
    for index in tuple(_recent):
        if index.source is source:
            return index
    index = SourceIndex(source)
    _recent[:] = [index, *_recent[:3]]
    return index

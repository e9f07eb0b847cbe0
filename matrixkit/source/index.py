"""A cell's frozen source by path, for the checks that read some of it."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from functools import cached_property
from typing import Protocol

from matrixkit.source.frozen import File, Files
from matrixkit.source.listing import Listing

_LARGEST_TEXT = 1 << 18


class SourceTexts(Protocol):
    @property
    def files(self) -> Collection[str]: ...

    def text(self, path: str) -> str:
        """Empty for a file that is absent, or too large to be a script."""


class WorkTreeTexts:
    """For a command that runs nothing, and so freezes no source."""

    def __init__(self, listing: Listing) -> None:
        self._root = listing.root
        self.files = listing.file_set

    def text(self, path: str) -> str:
        file = self._root / path
        if path not in self.files or not file.is_file() or file.stat().st_size > _LARGEST_TEXT:
            return ""
        return file.read_bytes().decode(errors="replace")


class SourceIndex:
    def __init__(self, source: Files) -> None:
        self.source = source
        self.files: dict[str, File] = {file.path: file for file in source.files}

    @cached_property
    def folders(self) -> frozenset[str]:
        return frozenset(self.source.folders)

    def text(self, path: str) -> str:
        file = self.files.get(path)
        if file and file.link:
            file = self.files.get(posixpath.normpath(f"{path}/../{file.link}"))
        if file is None or file.size > _LARGEST_TEXT:
            return ""
        return b"".join(self.source.content(file)).decode(errors="replace")


# A run has one source, or a few with `ref`. Looking one up must not hash all of its files.
_recent: list[SourceIndex] = []


def source_index(source: Files) -> SourceIndex:
    for index in tuple(_recent):
        if index.source is source:
            return index
    index = SourceIndex(source)
    _recent[:] = [index, *_recent[:3]]
    return index

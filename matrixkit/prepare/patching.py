"""Reusing the snapshot of an earlier source, so that an edit costs a copy of what was edited.

Each listing is named by its own digest, so a damaged one is passed over and never misleads.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from matrixkit.source.frozen import Entry, Files, digest_of

FORMAT = 1
_LISTINGS_KEPT = 4
# Costs are in small files copied into a container. A patch is copied while devices are held.
_BYTES_PER_FILE = 32 << 10
_PER_CONTAINER, _PER_SNAPSHOT, _LARGEST_PATCH = 150, 600, 2000
# Below this, copying all of the source costs little more than copying any.
_SMALL = 300


def is_small(files: Files) -> bool:
    return _cost(files) <= _SMALL


class EarlierSources(Struct, frozen=True):
    """Listings of the sources that snapshots were last made of, in `folder`."""

    folder: Path
    # Each of them gets its own copy of a patch, where they would all share a new snapshot.
    cells: int

    def remember(self, source: Files) -> None:
        path = self.folder / f"{source.digest}.json"
        listing = {"format": FORMAT, "files": source.entries, "folders": source.empty_folders}
        with suppress(OSError):
            if self._read(path) is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(listing))
            os.utime(path)
            for outdated in self._newest_first()[_LISTINGS_KEPT:]:
                outdated.unlink()

    def patches(self, source: Files) -> Iterator[tuple[str, Files]]:
        """An earlier source's digest, and the files that turn it into this one, where that pays."""
        whole = _cost(source)
        most = min(
            _LARGEST_PATCH, whole // 4, (whole + _PER_SNAPSHOT) // self.cells - _PER_CONTAINER
        )
        today, names = set(source.entries), {file.path for file in source.files}
        for path in self._newest_first() if most > 0 else ():
            if (listing := self._read(path)) is None:
                continue
            entries, empty_folders = listing
            patch = source.only(name for name, *_ in today.difference(entries))
            modes = {name: executable for name, _, executable in entries}
            # Laying files on cannot take any away.
            is_addition = names.issuperset(modes)
            if is_addition and empty_folders == source.empty_folders and _cost(patch) <= most:
                only_edits = all(modes.get(file.path) == file.executable for file in patch.files)
                yield path.stem, replace(patch, only_edits=only_edits)

    def _newest_first(self) -> list[Path]:
        try:
            paths = self.folder.glob("*.json")
            return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)
        except OSError:
            return []

    def _read(self, path: Path) -> tuple[list[Entry], tuple[str, ...]] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            entries = [(name, content, executable) for name, content, executable in stored["files"]]
            empty_folders = tuple(stored["folders"])
            if digest_of(entries, empty_folders) == path.stem:
                return entries, empty_folders
        return None


def _cost(files: Files) -> int:
    return len(files.files) + files.size // _BYTES_PER_FILE

"""`caches` on the host, where nothing can be mounted."""

from __future__ import annotations

import os
from pathlib import Path

from matrixkit.executors.host import trees
from matrixkit.executors.host.system import link_folder
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` itself does, wherever it may point."""
    return path.parent.resolve().is_relative_to(folder.resolve())


class Caches:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def attach(self, name: str, written: str, live: Path) -> Path:
        """The path at which the job finds the cache."""
        # An absolute path replaces what comes before it.
        path = live / "home" / written[2:] if written[:2] == "~/" else live / "workspace" / written
        if not lies_in(path, live):
            self._use_in_place(name, path)
            return path
        kept = self._folder / name / "files"
        kept.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        trees.remove(path)
        link_folder(path, kept)
        return path

    def clear(self, name: str) -> list[str]:
        """Returns the folders that it spares, as they may hold more than a cache."""
        for note in (self._folder / name).glob("made-*"):
            trees.remove(_noted(note))
        found = [_noted(note) for note in (self._folder / name).glob("found-*")]
        trees.remove(self._folder / name)
        return found

    def _use_in_place(self, name: str, path: Path) -> None:
        path = path.resolve()
        made, found = (self._folder / name / f"{w}-{digest(str(path))}" for w in ("made", "found"))
        made.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(parents=True)
            found.unlink(missing_ok=True)
            note = made
        except FileExistsError:
            note = made if made.exists() else found
        except OSError as error:
            raise MachineError(
                f"cannot create the cache {name} at {path}: {error.strerror}",
                "give it a path that starts with ~/, which works on the host and in containers",
                cause="host",
            ) from None
        if not note.exists() or not _noted(note):
            note.write_bytes(os.fsencode(path))


def _noted(note: Path) -> str:
    return os.fsdecode(note.read_bytes())

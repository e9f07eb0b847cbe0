"""`caches` on the host, where nothing can be mounted."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from matrixkit.executors.file_times import with_ledgers
from matrixkit.executors.host import trees
from matrixkit.executors.host.ledgers import CacheHold, beside, forget_ledgers
from matrixkit.executors.host.system import link_folder
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` itself does, wherever it may point."""
    return path.parent.resolve().is_relative_to(folder.resolve())


def path_in(live: Path, written: str) -> Path:
    """Where a job finds a cache."""
    # An absolute path replaces what comes before it.
    return live / "home" / written[2:] if written[:2] == "~/" else live / "workspace" / written


def attach(path: Path, folder: Path, live: Path) -> None:
    # Outside `live` is a cache that is used in place, or one inside another.
    if lies_in(path, live):
        path.parent.mkdir(parents=True, exist_ok=True)
        trees.remove(path)
        link_folder(path, folder)
    else:
        path.mkdir(parents=True, exist_ok=True)


class Caches:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(
        self, caches: Mapping[str, str], live: Path, hold: CacheHold | None
    ) -> dict[str, Path]:
        """The folder that keeps each cache for a job in `live`."""
        folders = {}
        for name, written in sorted(caches.items()):
            own_hold = hold if name in with_ledgers(caches) else None
            path = path_in(live, written)
            if not os.path.isabs(written) or lies_in(path, live):
                folders[name] = self.instance(name, "files", own_hold)
                continue
            self._use_in_place(name, path)
            if own_hold:
                own_hold.take_in_place(name, path.resolve())
            folders[name] = path
        return folders

    def instance(self, name: str, kind: str, hold: CacheHold | None) -> Path:
        """One of the cache's folders of that kind which the job may use."""
        # Apart from the cache, so that emptying that does not make set-up run again.
        ledgers = self._folder / ".times" / name / kind
        number = hold.take_instance(ledgers) if hold else 1
        folder = self._folder / name / (kind if number == 1 else f"{kind}-{number}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def clear(self, name: str) -> list[str]:
        """Returns the folders that it spares, as they may hold more than a cache."""
        for note in (self._folder / name).glob("made-*"):
            trees.remove(_noted(note))
            forget_ledgers(beside(Path(_noted(note))))
        forget_ledgers(self._folder / ".times" / name)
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

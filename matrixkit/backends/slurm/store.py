"""Snapshots on the shared file system: a few large files each, which is what those are good at."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, cast

from matrixkit.executors.host import trees
from matrixkit.executors.protocol import Slot, Snapshot, SnapshotStore, Stored
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest
from matrixkit.source.frozen import File, Files

# What a snapshot's folder may hold: the whole working tree as a step left it, what the step changed
# in the image, and source files to lay on the tree.
TREE, LAYER, SOURCE = "tree.tar", "layer.squashfs", "source"
_ABOUT = "about.json"
_PREFIX = "slurm/"


class Store(SnapshotStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        try:
            snapshot_id = self._pointer(key, parent).read_text()
            return Snapshot(snapshot_id, parent.id, self._about(snapshot_id)["seconds"])
        except (OSError, ValueError):
            return None

    def touch(self, snapshot: Snapshot) -> None:
        with suppress(OSError):
            os.utime(self._path(snapshot.id) / _ABOUT)

    def lineage(self, snapshot: Snapshot) -> tuple[str, list[Path]]:
        """The base's id, and the folder of each snapshot on it, oldest first."""
        folders: list[Path] = []
        snapshot_id = snapshot.id
        while snapshot_id.startswith(_PREFIX):
            folders.insert(0, self._path(snapshot_id))
            try:
                snapshot_id = self._about(snapshot_id)["parent"]
            except FileNotFoundError:
                raise MachineError("a snapshot was removed during the run", cause="host") from None
        return snapshot_id, folders

    def adopt(self, draft: Path, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        snapshot = Snapshot(_PREFIX + secrets.token_hex(8), parent.id, seconds)
        (draft / _ABOUT).write_text(json.dumps({"parent": parent.id, "seconds": seconds}))
        self._folder.mkdir(parents=True, exist_ok=True)
        draft.rename(self._path(snapshot.id))
        self._pointer(key, parent).write_text(snapshot.id)
        return snapshot

    def entries(self) -> list[Stored]:
        found = []
        for path in self._folder.glob(f"*/{_ABOUT}"):
            with suppress(OSError, ValueError):
                snapshot_id = _PREFIX + path.parent.name
                parent = self._about(snapshot_id)["parent"]
                found.append(Stored(snapshot_id, parent, path.stat().st_mtime))
        return found

    def remove(self, snapshot_id: str) -> bool:
        (self._path(snapshot_id) / _ABOUT).unlink(missing_ok=True)
        trees.remove(self._path(snapshot_id))
        for pointer in self._folder.glob("*.latest"):
            with suppress(FileNotFoundError):
                if pointer.read_text() == snapshot_id:
                    pointer.unlink()
        return True

    def _path(self, snapshot_id: str) -> Path:
        return self._folder / snapshot_id.removeprefix(_PREFIX)

    def _pointer(self, key: str, parent: Snapshot) -> Path:
        return self._folder / f"{digest(key, parent.id)}.latest"

    def _about(self, snapshot_id: str) -> Any:
        return json.loads((self._path(snapshot_id) / _ABOUT).read_text())


def write_source(files: Files, path: Path) -> None:
    """One line that lists the files, and then their contents."""
    listed, offset = [], 0
    for file in files.files:
        listed.append(asdict(replace(file, offset=offset)))
        offset += file.size
    with path.open("wb") as target:
        target.write(json.dumps([listed, files.empty_folders]).encode() + b"\n")
        for file in files.files:
            target.writelines(files.content(file))


@contextmanager
def read_source(path: Path) -> Iterator[Files]:
    with path.open("rb") as source:
        listed, empty_folders = json.loads(source.readline())
        contents = cast(Any, _Contents(source))
        yield Files(contents, tuple(File(**each) for each in listed), tuple(empty_folders))


class _Contents:
    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._start = source, source.tell()

    def read(self, file: File) -> Iterator[bytes]:
        done = 0
        while done < file.size:
            self._source.seek(self._start + file.offset + done)
            if not (chunk := self._source.read(min(1 << 20, file.size - done))):
                raise MachineError("the cluster's copy of the source is cut short", cause="disk")
            done += len(chunk)
            yield chunk

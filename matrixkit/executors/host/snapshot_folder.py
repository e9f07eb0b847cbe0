"""Snapshots as folders, for host slots and for a cluster's shared file system.

Each snapshot is a folder with a random name. Its `about.json` names its parent, and has the time of
its last use. The file `KEY.latest` names the folder that was last saved under that key.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from matrixkit.executors.host import trees
from matrixkit.executors.protocol import Slot, Snapshot, SnapshotStore, Stored
from matrixkit.model.errors import MachineError

_log = logging.getLogger(__name__)
_ABOUT = "about.json"


class SnapshotFolder(SnapshotStore):
    def __init__(self, folder: Path, name: str) -> None:
        """A snapshot's id is this `name`, a slash and the name of its own folder."""
        self.folder = folder
        self._prefix = f"{name}/"

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        try:
            name = self.pointer(key, parent).read_text()
        except (OSError, ValueError):
            return None
        found = self._read(name)
        # A parent that was built again keeps its key, and outdates what was built on it.
        if found is None or found.parent != parent.id:
            return None
        return replace(found, key=parent.child_key(key))

    def save(self, draft: Path, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        """Move a finished folder into the store. Until then, a kill leaves no half snapshot."""
        name = secrets.token_hex(8)
        (draft / _ABOUT).write_text(json.dumps({"parent": parent.id, "seconds": seconds}))
        self.folder.mkdir(parents=True, exist_ok=True)
        draft.rename(self.folder / name)
        self.pointer(key, parent).write_text(name)
        _log.debug("snapshot %s saved on %s", self.folder / name, parent.id)
        return Snapshot(self._prefix + name, parent.id, seconds, key=parent.child_key(key))

    def touch(self, snapshot: Snapshot) -> None:
        about, now = self.path(snapshot.id) / _ABOUT, time.time_ns()
        with suppress(OSError):
            # Anyone who may write a file may do this.
            os.utime(about)
            # Only its owner may give a time fine enough to order the layers of one run.
            os.utime(about, ns=(now, now))

    def entries(self) -> list[Stored]:
        found = []
        for about in self.folder.glob(f"*/{_ABOUT}"):
            if snapshot := self._read(about.parent.name):
                with suppress(FileNotFoundError):
                    found.append(Stored(snapshot.id, snapshot.parent, about.stat().st_mtime))
        return found

    def remove(self, snapshot_id: str) -> bool:
        folder = self.path(snapshot_id)
        # First, so that nobody takes what is left of it for a snapshot.
        (folder / _ABOUT).unlink(missing_ok=True)
        trees.remove(folder)
        for pointer in self.folder.glob("*.latest"):
            with suppress(FileNotFoundError):
                # On a cluster, earlier releases wrote the whole id.
                if self.path(pointer.read_text()) == folder:
                    pointer.unlink()
        return True

    def ancestors(self, snapshot: Snapshot) -> tuple[str, list[Path]]:
        """Return the base's id, and the folder of each snapshot on it, oldest first."""
        folders: list[Path] = []
        snapshot_id = snapshot.id
        while snapshot_id.startswith(self._prefix):
            folders.insert(0, self.path(snapshot_id))
            stored = self._read(folders[0].name)
            if stored is None or stored.parent is None:
                raise MachineError("a snapshot was removed during the run", cause="host")
            snapshot_id = stored.parent
        return snapshot_id, folders

    def incomplete(self) -> list[Path]:
        """List the folders that have no description, as after a kill during a removal."""
        folders = [path for path in self.folder.glob("*") if path.is_dir()]
        return [folder for folder in folders if not (folder / _ABOUT).exists()]

    def path(self, snapshot_id: str) -> Path:
        return self.folder / snapshot_id.rpartition("/")[2]

    def pointer(self, key: str, parent: Snapshot) -> Path:
        return self.folder / f"{parent.child_key(key)}.latest"

    def _read(self, name: str) -> Snapshot | None:
        try:
            about = json.loads((self.folder / name / _ABOUT).read_text())
            return Snapshot(self._prefix + name, about["parent"], about["seconds"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

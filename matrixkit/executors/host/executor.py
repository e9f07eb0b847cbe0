"""The host executor."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.executors.host import interpreters, trees
from matrixkit.executors.host.caches import clear_cache
from matrixkit.executors.host.downloads import remove_downloads
from matrixkit.executors.host.launch import launch
from matrixkit.executors.host.slot import HostSlot, virtualenv_in
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
    Stored,
)
from matrixkit.executors.running import file_fault
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files

if TYPE_CHECKING:
    from matrixkit.model.settings import Settings


class HostExecutor(Executor, SnapshotStore):
    def __init__(
        self,
        state: Path,
        caches: Path,
        locks: tuple[int, ...] = (),
        make_venv: Callable[[HostSlot], None] = virtualenv_in,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Jobs inherit the descriptors `locks`, so leases last as long as their processes."""
        self._folder = state / "host"
        self._caches = caches
        self._locks = locks
        self._make_venv = make_venv
        self._note = note
        self._outdated_before = 0.0
        self._reserved: dict[Slot, HostSlot] = {}

    @property
    def snapshots(self) -> SnapshotStore:
        return self

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        return self.empty_environment(settings.python, fresh=fresh)

    def empty_environment(self, python: str | None = None, *, fresh: bool) -> Snapshot:
        if fresh:
            self._outdated_before = time.time()
        # With the folder, since snapshots stop working when the checkout is moved.
        return Snapshot("host:" + digest(*interpreters.identity(python), str(self._folder)))

    def slots(self, pool_key: str) -> list[Slot]:
        pool = pool_key[:12]
        existing = 0
        while os.path.exists(self._folder / pool / f"{existing}.lock"):
            existing += 1
        return [Slot(f"{pool}/{number}", exclusive=True) for number in range(existing + 1)]

    def reserve(self, slot: Slot) -> bool:
        host_slot = self.slot(slot.name)
        if not host_slot.try_lock():
            return False
        self._reserved[slot] = host_slot
        return True

    def release(self, slot: Slot) -> None:
        self._reserved.pop(slot).release()

    def open(self, slot: Slot, job: Job) -> AbstractContextManager[Sandbox]:
        return launch(self._reserved[slot], job, self._caches, self._locks, self._note)

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        return self.slot(slot.name).snapshots.find(slot, key, parent)

    def touch(self, snapshot: Snapshot) -> None:
        self._slot_of(snapshot.id).snapshots.touch(snapshot)

    def entries(self) -> list[Stored]:
        return [snapshot for slot in self._slots() for snapshot in slot.snapshots.entries()]

    def remove(self, snapshot_id: str) -> bool:
        slot = self._slot_of(snapshot_id)
        if not slot.try_lock():
            return False
        try:
            slot.snapshots.remove(snapshot_id)
            if not slot.snapshots.entries():
                trees.remove(slot.folder)
        finally:
            slot.release()
        return True

    def clear_cache(self, name: str) -> list[str]:
        return clear_cache(self._caches, name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "dead_runs":
            return self._remove_abandoned_files(dry_run=dry_run)
        if what == "unused":
            return self._remove_working_copies(dry_run=dry_run)
        if what == "downloads":
            return remove_downloads(self._caches, dry_run=dry_run)
        return []

    def _remove_abandoned_files(self, *, dry_run: bool) -> list[str]:
        """Remove what the jobs of killed runs wrote, which may hold a secret."""
        removed = []
        for slot in self._slots():
            try:
                # A clean slot is never locked, which would send another run to build a new one.
                if slot.abandoned() and slot.try_lock() and slot.abandoned():
                    if not dry_run:
                        for path in slot.abandoned():
                            trees.remove(path)
                    removed.append(f"files in host workspace {slot.name}")
            except OSError as error:
                why = file_fault(error).problem
                self._note(f"warning: a killed run's files are left in {slot.folder}: {why}")
            finally:
                slot.release()
        return removed

    def _remove_working_copies(self, *, dry_run: bool) -> list[str]:
        """Remove the working copies that no job is using. The next job restores its own."""
        removed = []
        for slot in self._slots():
            if slot.live.exists() and slot.try_lock():
                removed.append(f"host workspace {slot.name}")
                if not dry_run:
                    slot.mark_dirty()
                    trees.remove(slot.live if slot.snapshots.entries() else slot.folder)
                slot.release()
        return removed

    def slot(self, name: str) -> HostSlot:
        return HostSlot(self._folder / name, self._make_venv, self._outdated_before)

    def _slot_of(self, snapshot_id: str) -> HostSlot:
        return self.slot(snapshot_id.rpartition("/")[0])

    def _slots(self) -> list[HostSlot]:
        locks = sorted(self._folder.glob("[!.]*/*.lock"))
        return [self.slot(f"{lock.parent.name}/{lock.stem}") for lock in locks]

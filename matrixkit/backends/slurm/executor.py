"""The cluster's executor, with one slot: any number of jobs share a snapshot."""

from __future__ import annotations

import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.backends.remote.client import RemoteSandbox, portable_job
from matrixkit.backends.slurm import queue
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.backends.slurm.store import SOURCE, Store, write_source
from matrixkit.executors.host import trees
from matrixkit.executors.host.caches import Caches
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    StartTask,
)
from matrixkit.model.errors import StoppedError
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files

if TYPE_CHECKING:
    from matrixkit.backends.slurm.machine import Cluster
    from matrixkit.model.settings import Settings


@dataclass(frozen=True)
class _FilesOnlySandbox(Sandbox):
    """A layer that is only files needs no job."""

    store: Store
    draft: Path
    parent: Snapshot

    def commit(self, key: str, seconds: float) -> Snapshot:
        return self.store.adopt(self.draft, key, self.parent, seconds)


class _NodeSandbox(RemoteSandbox):
    def __init__(self, batch_job: BatchJob, draft: _FilesOnlySandbox) -> None:
        assert batch_job.node
        super().__init__(batch_job.rpc, batch_job.node.name)
        self._draft = draft

    def commit(self, key: str, seconds: float) -> Snapshot:
        """Have the node fill the draft, and store that from here."""
        super().commit(key, seconds)
        return self._draft.commit(key, seconds)


class SlurmExecutor(Executor):
    def __init__(self, cluster: Cluster, *, containers: bool) -> None:
        self._cluster, self._containers = cluster, containers
        snapshots = cluster.folder / ("layers" if containers else "environments")
        self._slot = Slot(str(snapshots))
        self._store = Store(snapshots)
        self._images = cluster.images
        self._caches = cluster.folder / "caches"
        self._sources: dict[str, Path] = {}
        self._writing = threading.Lock()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        if not (reference := settings.image):
            # With the partition, whose nodes may have another system or processor.
            partition = self._cluster.slurm.partition
            return Snapshot("host:" + digest(sys.base_prefix, sys.version, partition))
        if reference.startswith("sha256:"):
            return self._images.with_id(reference)
        lock_name = f"pull-{digest(self._slot.name, reference)}"
        with self._cluster.lock(lock_name, self._cluster.context.cancel) as is_ours:
            if not is_ours:
                raise StoppedError
            if (found := self._images.find(reference)) and (not fresh or "@" in reference):
                return found
            with start(f"pull {reference}") as task:
                return self._images.pull(reference, task, settings.setup_timeout)

    @property
    def snapshots(self) -> Store:
        return self._store

    def has_image(self, image_id: str) -> bool:
        return self._images.path(image_id).exists()

    def slots(self, pool_key: str) -> list[Slot]:
        return [self._slot]

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        (draft := self._cluster.queue.folder / f"draft-{secrets.token_hex(8)}").mkdir()
        try:
            staged = _FilesOnlySandbox(self._store, draft, job.snapshot)
            if job.script is None:
                if job.files is not None:
                    write_source(job.files, draft / SOURCE)
                yield staged
                return
            batch_job = self._cluster.batch_jobs[job.allocation]
            request = self._request(job, draft, batch_job.folder)
            sandbox = _NodeSandbox(batch_job, staged)
            context = self._cluster.context
            with sandbox.open(request, context.cancel, context.note):
                yield sandbox
        finally:
            trees.remove(draft)

    def clear_cache(self, name: str) -> list[str]:
        return Caches(self._caches).clear(name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "dead_runs":
            return list(queue.clean_dead_runs(self._cluster.runs, dry_run=dry_run))
        if what == "unused":
            return self._remove_unused_images(dry_run=dry_run)
        return []

    def _remove_unused_images(self, *, dry_run: bool) -> list[str]:
        """Images that no snapshot is built on, unless a run may be about to."""
        if not self._containers or any(self._cluster.runs.glob("*.alive")):
            return []
        used = {self._images.path(each.parent) for each in self._store.entries() if each.parent}
        unused = sorted(set(self._images.folder.glob("*.sif")) - used)
        for path in () if dry_run else (*unused, *self._images.folder.glob("*.draft")):
            path.unlink()
            for note in (path.with_suffix(".env"), *path.parent.glob(f"{path.stem}.*.names")):
                note.unlink(missing_ok=True)
        return [f"image {path.stem[:12]}" for path in unused]

    def _request(self, job: Job, draft: Path, job_folder: Path) -> LaunchRequest:
        base, snapshots = self._store.lineage(job.snapshot)
        # A login node's own files need not exist on the compute nodes.
        bundles = {
            name: Path(shutil.copyfile(path, job_folder / f"{digest(str(path))}.pem"))
            for name, path in job.host_inputs.ca_files.items()
        }
        return LaunchRequest(
            job=portable_job(job, replace(job.host_inputs, ca_files=bundles)),
            snapshots=snapshots,
            source=None if job.files is None else self._shared(job.files),
            image=self._images.image(base) if self._containers else None,
            draft=draft,
            caches=self._caches,
            root=self._cluster.context.root,
            scratch=self._cluster.slurm.scratch,
        )

    def _shared(self, files: Files) -> Path:
        with self._writing:
            if files.digest not in self._sources:
                path = self._cluster.queue.folder / f"source-{secrets.token_hex(8)}"
                write_source(files, path)
                self._sources[files.digest] = path
            return self._sources[files.digest]

"""The cluster's executor, with one slot: any number of jobs share a snapshot."""

from __future__ import annotations

import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from matrixkit.agent.cleanup import remove_quietly
from matrixkit.backends.protocol import BackendContext, Machine
from matrixkit.backends.remote.client import RemoteSandbox, portable_job
from matrixkit.backends.slurm import queue
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.images import Images
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.backends.slurm.queue import Queue
from matrixkit.backends.slurm.store import SOURCE, write_source
from matrixkit.executors.host import interpreters
from matrixkit.executors.host.caches import clear_cache
from matrixkit.executors.host.downloads import remove_downloads
from matrixkit.executors.host.snapshot_folder import SnapshotFolder
from matrixkit.executors.multi_node.executor import PerWorkerAttachment, open_on_workers
from matrixkit.executors.outputs import link_tree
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
from matrixkit.model.settings import Settings, Slurm
from matrixkit.model.text import digest, duration
from matrixkit.source.frozen import Files


class Cluster:
    """What one run has on a cluster: its folders on the shared file system, and its batch jobs."""

    def __init__(self, slurm: Slurm, context: BackendContext) -> None:
        self.slurm = slurm
        self.context = context
        self.folder = context.state / "slurm"
        if slurm.dir:
            project = f"{context.root.name}-{digest(str(context.root))[:8]}"
            self.folder = context.root / os.path.expanduser(os.path.expandvars(slurm.dir)) / project
        self.runs = self.folder / "runs"
        # By the name of the allocation that each serves.
        self.batch_jobs: dict[str, BatchJob] = {}
        self._queue: Queue | None = None
        self._opening = threading.Lock()

    @property
    def queue(self) -> Queue:
        """The run's queue, whose folder and watchdog are made at the first use."""
        with self._opening:
            if self._queue is None:
                self._queue = Queue(self.runs, self.context.run_id, self.context.note)
            return self._queue

    def close(self) -> None:
        if self._queue:
            self._queue.close()


@dataclass(frozen=True)
class _FilesOnlySandbox(Sandbox):
    """A layer that is only files needs no job."""

    store: SnapshotFolder
    draft: Path
    parent: Snapshot

    def commit(self, key: str, seconds: float) -> Snapshot:
        return self.store.save(self.draft, key, self.parent, seconds)


class _NodeSandbox(RemoteSandbox):
    def __init__(self, batch_job: BatchJob, worker: int, draft: _FilesOnlySandbox) -> None:
        super().__init__(batch_job.links[worker].rpc)
        self._batch_job = batch_job
        self._draft = draft

    def commit(self, key: str, seconds: float) -> Snapshot:
        """Have the node fill the draft, and store that from here."""
        super().commit(key, seconds)
        return self._draft.commit(key, seconds)

    def shell_notes(self) -> list[str]:
        job = self._batch_job
        if job.ends_at is None:
            return [f"this is {job.title}"]
        left = duration(max(0, job.ends_at - time.monotonic()))
        return [f"{job.title} ends in {left}; to ask for more time, raise timeout with --set"]


class SlurmExecutor(Executor):
    def __init__(self, cluster: Cluster, machine: Machine, *, containers: bool) -> None:
        self._cluster = cluster
        self._machine = machine
        self._containers = containers
        snapshots = cluster.folder / ("layers" if containers else "environments")
        self._slot = Slot(str(snapshots))
        self._store = SnapshotFolder(snapshots, "slurm")
        self._images = Images(cluster.folder / "images")
        self._caches = cluster.folder / "caches"
        self._sources: dict[str, Path] = {}
        self._writing = threading.Lock()
        self._inputs: dict[Path, Path] = {}
        self._staging = threading.Lock()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        reference = settings.image
        if not reference:
            # With the partition, whose nodes may have another system or processor.
            partition = self._cluster.slurm.partition
            return Snapshot("host:" + digest(*interpreters.identity(settings.python), partition))
        # Its mark keeps `clean` from an image that has no snapshot yet.
        _ = self._cluster.queue
        if reference.startswith("sha256:"):
            return self._images.with_id(reference)
        lock_name = f"pull-{digest(self._slot.name, reference)}"
        with self._machine.lock(lock_name, self._cluster.context.cancel) as is_ours:
            if not is_ours:
                raise StoppedError
            found = self._images.find(reference)
            if found and (not fresh or "@" in reference):
                return found
            with start(f"pull {reference}") as task:
                return self._images.pull(reference, task, settings.setup_timeout)

    @property
    def snapshots(self) -> SnapshotFolder:
        return self._store

    def has_image(self, image_id: str) -> bool:
        return self._images.path(image_id).exists()

    def slots(self, pool_key: str) -> list[Slot]:
        return [self._slot]

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        self._shared_inputs(needed_outputs)

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        draft = self._cluster.queue.folder / f"draft-{secrets.token_hex(8)}"
        draft.mkdir()
        try:
            staged = _FilesOnlySandbox(self._store, draft, job.snapshot)
            # A job that has an allocation and no script is there for a shell.
            if not job.allocation:
                if job.files is not None:
                    write_source(job.files, draft / SOURCE)
                yield staged
                return
            batch_job = self._cluster.batch_jobs[job.allocation]
            request = self._request(job, draft, batch_job.folder)

            def open_on(worker: int, own: Job) -> AbstractContextManager[Sandbox]:
                sandbox = _NodeSandbox(batch_job, worker, staged)
                return sandbox.open(replace(request, job=own), self._cluster.context.cancel)

            opening: AbstractContextManager[Sandbox]
            if isinstance(job.attachment, PerWorkerAttachment):
                opening = open_on_workers(request.job, len(batch_job.links), open_on)
            else:
                opening = open_on(0, request.job)
            with opening as sandbox:
                yield sandbox
        finally:
            # What stays goes with the run's folder, or is named then.
            remove_quietly(draft)

    def clear_cache(self, name: str) -> list[str]:
        return clear_cache(self._caches, name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "dead_runs":
            note = self._cluster.context.note
            return list(queue.clean_dead_runs(self._cluster.runs, note, dry_run=dry_run))
        if what == "unused":
            return self._remove_unused_images(dry_run=dry_run)
        if what == "downloads":
            return remove_downloads(self._caches, dry_run=dry_run)
        return []

    def _remove_unused_images(self, *, dry_run: bool) -> list[str]:
        """Remove the images that no snapshot is built on, unless a run may be about to."""
        if not self._containers or any(self._cluster.runs.glob("*.alive")):
            return []
        used = [stored.parent for stored in self._store.entries() if stored.parent]
        return self._images.remove_all_but(used, dry_run=dry_run)

    def _request(self, job: Job, draft: Path, job_folder: Path) -> LaunchRequest:
        base, snapshots = self._store.ancestors(job.snapshot)
        if job.settings.python and not self._containers:
            # The node's PATH may lead to another.
            path = interpreters.find(job.settings.python).path
            job = replace(job, settings=structs.replace(job.settings, python=path))
        if job.needed_outputs:
            job = replace(job, needed_outputs=self._shared_inputs(job.needed_outputs))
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
        """Write the files to the shared file system, once, and return their path."""
        with self._writing:
            if files.digest not in self._sources:
                path = self._cluster.queue.folder / f"source-{secrets.token_hex(8)}"
                write_source(files, path)
                self._sources[files.digest] = path
            return self._sources[files.digest]

    def _shared_inputs(self, folder: Path) -> Path:
        """Put the folder on the shared file system, once, and return its path there."""
        with self._staging:
            if folder not in self._inputs:
                path = self._cluster.queue.folder / f"inputs-{secrets.token_hex(8)}"
                link_tree(folder, path)
                self._inputs[folder] = path
            return self._inputs[folder]

"""What one run has on a cluster: its folders on the shared file system, and its batch jobs."""

from __future__ import annotations

import os
import threading

from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.queue import Queue
from matrixkit.model.settings import Slurm
from matrixkit.model.text import digest


class Cluster:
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

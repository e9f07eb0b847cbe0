"""The cluster as a machine. A job's allocation stands in for a lease on devices."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from matrixkit.backends.lock_folder import open_ledger, user_and_process
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.executor import SlurmExecutor
from matrixkit.backends.slurm.gpus import Gpus
from matrixkit.backends.slurm.images import Images, apptainer
from matrixkit.backends.slurm.queue import Queue
from matrixkit.executors.protocol import Executor, Job
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import Settings, Slurm
from matrixkit.model.text import digest, duration

# For unpacking, saving and diagnosing, so that matrixkit's own limit is the one that is reached.
_SPARE_MINUTES = 10


class Cluster:
    def __init__(self, slurm: Slurm, context: BackendContext) -> None:
        self.slurm, self.context = slurm, context
        self.name = f"slurm:{slurm.partition}" if slurm.partition else "slurm"
        self.cpus = slurm.max_jobs
        self.hardware = Gpus(slurm, partial(context.with_retries, client.nodes, 2))
        # For exclusive names, and for the snapshots that are in use.
        self._locks, self.leases = open_ledger(user_and_process())
        self.folder = context.state / "slurm"
        if slurm.dir:
            project = f"{context.root.name}-{digest(str(context.root))[:8]}"
            self.folder = context.root / os.path.expanduser(os.path.expandvars(slurm.dir)) / project
        self.runs = self.folder / "runs"
        self.images = Images(self.folder / "images")
        self._queue: Queue | None = None
        self._opening = threading.Lock()
        self._batch_jobs: dict[int, BatchJob] = {}

    @property
    def queue(self) -> Queue:
        with self._opening:
            self._queue = self._queue or Queue(self.runs, self.context.run_id)
            return self._queue

    @contextmanager
    def allocate(
        self,
        name: str,
        resources: Resources,
        settings: Settings,
        seconds: float | None,
        waiting: Callable[[str], None],
    ) -> Iterator[Allocation]:
        options = [f"--comment={name.partition(': ')[0]}", *self._options(settings, seconds)]
        kind, count = "", 0
        if settings.accelerator not in (None, "none"):
            kind, count = self.hardware.choose(settings, resources.count)
            options.append(f"--gres=gpu:{kind}:{count}" if kind else f"--gres=gpu:{count}")
        batch_job = BatchJob(self.queue, self.context.cancel)
        self._batch_jobs[batch_job.number] = batch_job
        try:
            arrival = batch_job.start([*self.slurm.options, *options], waiting)
            if len(arrival.gpus) < count:
                problem = f"Slurm named {len(arrival.gpus)} of {count} GPUs on {arrival.node}"
                raise MachineError(problem, "have gres.conf list their files", cause="slurm")
            devices = (Device(pool="gpu", id=each, model=kind or None) for each in arrival.gpus)
            # No descriptor reaches a node, so `locks` is free to name the allocation.
            yield Allocation(tuple(devices)[:count], arrival.port, (batch_job.number,))
        finally:
            del self._batch_jobs[batch_job.number]
            batch_job.close()

    def batch_job_of(self, job: Job) -> BatchJob:
        return self._batch_jobs[job.locks[0]]

    def clock(self) -> float:
        return time.monotonic()

    def open_executor(self, *, containers: bool) -> Executor:
        client.require_slurm()
        # Or a folder of that very name would appear in the checkout.
        if "$" in os.path.expandvars(self.slurm.dir or ""):
            problem = f"slurm.dir names a variable that is not set: {self.slurm.dir}"
            raise MachineError(problem, "set it, or write the path out", cause="slurm")
        if containers:
            apptainer()
        return SlurmExecutor(self, containers=containers)

    def has_image(self, image_id: str) -> bool:
        return self.images.path(image_id).exists()

    def turn(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        return self._locks.turn(name, cancel)

    def is_taken(self, name: str) -> bool:
        return self._locks.is_locked(name)

    def close(self) -> None:
        self.leases.close()
        if self._queue:
            self._queue.close()

    def _options(self, settings: Settings, seconds: float | None) -> list[str]:
        minutes = None if seconds is None else math.ceil(seconds / 60) + _SPARE_MINUTES
        # Slurm would keep a job that asks for more in the queue for ever.
        if (most := self.hardware.most_minutes()) and seconds and minutes and minutes > most:
            minutes = most
            if seconds > most * 60:
                self.context.note(f"{self.name} ends every job after {duration(most * 60)}")
        given = {
            "partition": self.slurm.partition,
            "account": self.slurm.account,
            "time": minutes or most,
            "mem": settings.memory and f"{math.ceil(settings.memory / 2**20)}M",
        }
        return [f"--{name}={value}" for name, value in given.items() if value]

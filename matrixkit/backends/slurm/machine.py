"""The cluster as a machine. Leases cover only exclusive names: Slurm hands out the GPUs."""

from __future__ import annotations

import math
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.checks.diagnostic import Diagnostic
from matrixkit.backends.ledger_machine import LocalLedgerMachine
from matrixkit.backends.protocol import AttachedDevices, Backend, BackendContext
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.executor import SlurmExecutor
from matrixkit.backends.slurm.gpus import Gpus
from matrixkit.backends.slurm.images import Images, apptainer
from matrixkit.backends.slurm.queue import Queue
from matrixkit.executors.protocol import Executor
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Settings, Slurm
from matrixkit.model.text import digest, duration

# For unpacking, saving and diagnosing, so that matrixkit's own limit is the one that is reached.
_SPARE_MINUTES = 10


class SlurmBackend(Backend):
    shares_hub_cache = True

    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._clusters: dict[Slurm, Cluster] = {}

    def machine(self, settings: Settings) -> Cluster:
        slurm = settings.slurm
        assert slurm
        if slurm not in self._clusters:
            self._clusters[slurm] = Cluster(slurm, self._context)
        return self._clusters[slurm]

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        return self.machine(settings).check(settings)

    def close(self) -> None:
        parallel_map(self._clusters.values(), Cluster.close)


class Cluster(LocalLedgerMachine):
    def __init__(self, slurm: Slurm, context: BackendContext) -> None:
        self.slurm, self.context = slurm, context
        self.name = f"slurm:{slurm.partition}" if slurm.partition else "slurm"
        self._gpus = Gpus(slurm, partial(context.with_retries, client.nodes, 2))
        super().__init__(context.note)
        self.folder = context.state / "slurm"
        if slurm.dir:
            project = f"{context.root.name}-{digest(str(context.root))[:8]}"
            self.folder = context.root / os.path.expanduser(os.path.expandvars(slurm.dir)) / project
        self.runs = self.folder / "runs"
        self.images = Images(self.folder / "images")
        self._queue: Queue | None = None
        self._opening = threading.Lock()
        # By the name of the allocation that each serves.
        self.batch_jobs: dict[str, BatchJob] = {}

    @property
    def queue(self) -> Queue:
        with self._opening:
            self._queue = self._queue or Queue(self.runs, self.context.run_id)
            return self._queue

    @property
    def max_jobs(self) -> int:
        return self.slurm.max_jobs

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        return self._gpus.resolve(settings, count)

    def facts(self, settings: Settings) -> dict[str, str]:
        return {} if settings.in_container else {"python": platform.python_version()}

    @contextmanager
    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> Iterator[AttachedDevices]:
        """Submit a batch job, and wait until it runs."""
        name = allocation.name
        if name in self.batch_jobs:
            # A set-up step that runs again for a cell shares the cell's batch job.
            yield self._gpus.attach(allocation)
            return
        options = [f"--comment={name.partition(': ')[0]}", *self._options(settings, time_limit)]
        kind, count = "", 0
        if settings.accelerator not in (None, "none"):
            kind, count = self._gpus.choose(settings, allocation.resources.count)
            options.append(f"--gres=gpu:{kind}:{count}" if kind else f"--gres=gpu:{count}")
        batch_job = BatchJob(self.queue, self.context.cancel)
        self.batch_jobs[name] = batch_job
        try:
            node_info = batch_job.start([*self.slurm.options, *options], waiting)
            if len(node_info.gpus) < count:
                problem = f"Slurm named {len(node_info.gpus)} of {count} GPUs on {node_info.name}"
                raise MachineError(problem, "have gres.conf list their files", cause="slurm")
            devices = (Device(pool="gpu", id=each, model=kind or None) for each in node_info.gpus)
            granted = replace(allocation, devices=tuple(devices)[:count], port=node_info.port)
            yield self._gpus.attach(granted)
        finally:
            del self.batch_jobs[name]
            batch_job.close()

    def executor(self, *, containers: bool) -> Executor:
        client.require_slurm()
        # Or a folder of that very name would appear in the checkout.
        if "$" in os.path.expandvars(self.slurm.dir or ""):
            problem = f"slurm.dir names a variable that is not set: {self.slurm.dir}"
            raise MachineError(problem, "set it, or write the path out", cause="slurm")
        if containers:
            apptainer()
        return SlurmExecutor(self, containers=containers)

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        """Say what is in order, up to the first problem. No job is submitted."""
        try:
            partitions = sorted({nodes.partition for nodes in self._gpus.nodes})
            yield Diagnostic("machine", f"Slurm answers for {', '.join(partitions)}")
            self.resolve(settings)
            if settings.image:
                yield Diagnostic("machine", f"Apptainer is at {apptainer()}")
        except MachineError as error:
            yield Diagnostic.from_error("machine", error)

    def close(self) -> None:
        super().close()
        if self._queue:
            self._queue.close()

    def _options(self, settings: Settings, seconds: float | None) -> list[str]:
        minutes = None if seconds is None else math.ceil(seconds / 60) + _SPARE_MINUTES
        # Slurm would keep a job that asks for more in the queue for ever.
        if (most := self._gpus.most_minutes()) and seconds and minutes and minutes > most:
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

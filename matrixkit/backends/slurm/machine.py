"""The cluster as a machine. Leases cover only exclusive names: Slurm hands out the GPUs."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from matrixkit.backends.checks.diagnostic import Diagnostic
from matrixkit.backends.local import LocalMachine
from matrixkit.backends.protocol import AttachedDevices, BackendContext, StaticBackend
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.cluster import Cluster
from matrixkit.backends.slurm.executor import SlurmExecutor
from matrixkit.backends.slurm.gpus import Gpus
from matrixkit.backends.slurm.images import apptainer
from matrixkit.executors.protocol import Executor
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Settings, Slurm
from matrixkit.model.text import duration

# For unpacking, saving and diagnosing, so that matrixkit's own limit is the one that is reached.
_SPARE_MINUTES = 10


class SlurmBackend(StaticBackend):
    shares_hub_cache = True

    def make_machine(self, settings: Settings) -> SlurmMachine:
        assert settings.slurm
        return SlurmMachine(settings.slurm, self.context)

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        machine = self.machine(settings)
        assert isinstance(machine, SlurmMachine)
        return machine.check(settings)


class SlurmMachine(LocalMachine):
    def __init__(self, slurm: Slurm, context: BackendContext) -> None:
        super().__init__(context)
        self._slurm = slurm
        self._cluster = Cluster(slurm, context)
        self.name = f"slurm:{slurm.partition}" if slurm.partition else "slurm"
        self._gpus = Gpus(slurm, partial(context.with_retries, client.nodes, 2))

    @property
    def max_jobs(self) -> int:
        return self._slurm.max_jobs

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
        if name in self._cluster.batch_jobs:
            # A set-up step that runs again for a cell shares the cell's batch job.
            yield self._gpus.attach(allocation)
            return
        options = [f"--comment={name.partition(': ')[0]}", *self._options(settings, time_limit)]
        kind = ""
        count = 0
        if settings.accelerator not in (None, "none"):
            kind, count = self._gpus.choose(settings, allocation.resources.count)
            options.append(f"--gres=gpu:{kind}:{count}" if kind else f"--gres=gpu:{count}")
        batch_job = BatchJob(self._cluster.queue, self._context.cancel)
        self._cluster.batch_jobs[name] = batch_job
        try:
            node = batch_job.start([*self._slurm.options, *options], waiting)
            if len(node.gpus) < count:
                problem = f"Slurm named {len(node.gpus)} of {count} GPUs on {node.name}"
                raise MachineError(problem, "have gres.conf list their files", cause="slurm")
            devices = [Device(pool="gpu", id=gpu, model=kind or None) for gpu in node.gpus[:count]]
            granted = replace(allocation, devices=tuple(devices), port=node.port)
            yield self._gpus.attach(granted)
        finally:
            del self._cluster.batch_jobs[name]
            batch_job.close()

    def executor(self, *, containers: bool) -> Executor:
        client.require_slurm()
        # Or a folder of that very name would appear in the checkout.
        if "$" in os.path.expandvars(self._slurm.dir or ""):
            problem = f"slurm.dir names a variable that is not set: {self._slurm.dir}"
            raise MachineError(problem, "set it, or write the path out", cause="slurm")
        if containers:
            apptainer()
        return SlurmExecutor(self._cluster, self, containers=containers)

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
        self._cluster.close()

    def _options(self, settings: Settings, seconds: float | None) -> list[str]:
        given = {
            "partition": self._slurm.partition,
            "account": self._slurm.account,
            "time": self._minutes(seconds),
            "mem": settings.memory and f"{math.ceil(settings.memory / 2**20)}M",
        }
        return [f"--{name}={value}" for name, value in given.items() if value]

    def _minutes(self, seconds: float | None) -> int | None:
        """Choose a job's time limit. One over the partition's would be queued for ever."""
        most = self._gpus.most_minutes()
        if seconds is None:
            return most
        minutes = math.ceil(seconds / 60) + _SPARE_MINUTES
        if not most:
            return minutes
        if seconds > most * 60:
            self._context.note(f"{self.name} ends every job after {duration(most * 60)}")
        return min(minutes, most)

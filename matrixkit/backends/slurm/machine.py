"""The cluster as a machine. Leases cover only exclusive names: Slurm hands out the GPUs."""

from __future__ import annotations

import math
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from matrixkit.backends.devices.nvidia import PCI_ORDER
from matrixkit.backends.local import LocalMachine
from matrixkit.backends.protocol import AttachedDevices, BackendContext, Diagnostic, StaticBackend
from matrixkit.backends.resources import Allocation, NoHardwareError, Resources
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.executor import Cluster, SlurmExecutor
from matrixkit.backends.slurm.images import apptainer
from matrixkit.backends.slurm.node.request import NodeInfo
from matrixkit.executors.multi_node.executor import PerWorkerAttachment
from matrixkit.executors.protocol import Attachment, Executor
from matrixkit.model.errors import MachineError, suggest
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Settings, Slurm
from matrixkit.model.text import counted, duration

# For unpacking, saving and diagnosing, so that matrixkit's own limit is the one that is reached.
_SPARE_MINUTES = 10


class SlurmBackend(StaticBackend):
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

    @property
    def max_jobs(self) -> int:
        return self._slurm.max_jobs

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        # Set-up runs once.
        workers = 1 if count else settings.nodes
        count = count or settings.devices
        if workers > 1:
            self._require_nodes(workers)
        if settings.has_accelerator:
            count = self._choose_gpus(settings, count, workers)[1]
        required = tuple(f"exclusive/slurm/{name}" for name in settings.exclusive)
        return Resources(count=1 if count == "all" else count, required=required, port=True)

    def facts(self, settings: Settings) -> dict[str, str]:
        return (
            {}
            if settings.in_container or settings.python
            else {"python": platform.python_version()}
        )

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
            yield _attached(allocation)
            return
        options = [f"--comment={name.partition(': ')[0]}", *self._options(settings)]
        minutes = self._minutes(time_limit)
        kind = ""
        count = 0
        if settings.has_accelerator:
            kind, count = self._choose_gpus(settings, allocation.resources.count, settings.nodes)
            options.append(f"--gres=gpu:{kind}:{count}" if kind else f"--gres=gpu:{count}")
        batch_job = BatchJob(self._cluster.queue, self._context.cancel, settings.nodes)
        self._cluster.batch_jobs[name] = batch_job
        try:
            nodes = batch_job.start([*self._slurm.options, *options], minutes, waiting)
            gpus = [_gpus_on(node, count) for node in nodes]
            devices = [
                Device(pool="gpu", id=gpu, model=kind or None) for own in gpus for gpu in own
            ]
            attached = _attached(replace(allocation, devices=tuple(devices), port=nodes[0].port))
            if len(nodes) > 1:
                workers = tuple(Attachment(gpus=own) for own in gpus)
                master = (nodes[0].host_name, nodes[0].port)
                attachment = PerWorkerAttachment(workers=workers, master=master)
                attached = replace(attached, attachment=attachment)
            yield attached
        finally:
            del self._cluster.batch_jobs[name]
            batch_job.close()

    def executor(self, *, containers: bool) -> Executor:
        client.require_slurm()
        self._check_folder()
        if containers:
            apptainer()
        return SlurmExecutor(self._cluster, self, containers=containers)

    def _check_folder(self) -> None:
        # Or a folder of that very name would appear in the checkout.
        if "$" in os.path.expandvars(self._slurm.dir or ""):
            problem = f"slurm.dir names a variable that is not set: {self._slurm.dir}"
            raise MachineError(problem, "set it, or write the path out", cause="slurm")

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        """Say what is in order, up to the first problem. No job is submitted."""
        try:
            partitions = sorted({nodes.partition for nodes in self._nodes})
            yield Diagnostic("machine", f"Slurm answers for {', '.join(partitions)}")
            self._check_folder()
            self.resolve(settings)
            if settings.image:
                yield Diagnostic("machine", f"Apptainer is at {apptainer()}")
        except MachineError as error:
            yield Diagnostic.from_error("machine", error)

    def close(self) -> None:
        super().close()
        self._cluster.close()

    def _options(self, settings: Settings) -> list[str]:
        given = {
            "partition": self._slurm.partition,
            "account": self._slurm.account,
            "mem": settings.memory and f"{math.ceil(settings.memory / 2**20)}M",
        }
        return [f"--{name}={value}" for name, value in given.items() if value]

    def _minutes(self, seconds: float | None) -> int | None:
        """Choose a job's time limit. One over the partition's would be queued for ever."""
        most = self._most_minutes()
        if seconds is None:
            return most
        minutes = math.ceil(seconds / 60) + _SPARE_MINUTES
        if not most:
            return minutes
        if seconds > most * 60:
            self._context.note(f"{self.name} ends every job after {duration(most * 60)}")
        return min(minutes, most)

    def _require_nodes(self, workers: int) -> None:
        sizes: Counter[str] = Counter()
        for each in self._nodes:
            sizes[each.partition] += each.count
        most = max(sizes.values(), default=0)
        if most < workers:
            where = self._where if self._slurm.partition else "the cluster's largest partition"
            raise NoHardwareError(f"needs {workers} nodes, and {where} has {most}")

    @property
    def _where(self) -> str:
        return f"the partition {self._slurm.partition}" if self._slurm.partition else "the cluster"

    def _choose_gpus(self, settings: Settings, count: DeviceCount, workers: int) -> tuple[str, int]:
        """Return Slurm's name for the GPUs' type, which is empty for any, and their number."""
        model = settings.device_model.strip()
        words = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", model)))
        named = re.compile(rf"(?<![a-z0-9]){words}(?![a-z0-9])", re.IGNORECASE)
        types = sorted({name for each in self._nodes for name in each.gpus if name})
        kinds = filter(named.search, types) if model else [""]
        offers = [(kind, _most_gpus(self._nodes, kind, workers)) for kind in kinds]
        kind, most = max(offers, key=lambda offer: offer[1], default=("", 0))
        least = 1 if count == "all" else count
        if most >= least:
            return kind, most if count == "all" else count
        problem = f"needs {counted(least, f'{settings.accelerator} device')}"
        if workers > 1:
            problem += f" on each of {workers} nodes, and no {workers} nodes of {self._where} have"
        else:
            problem += f", and no node of {self._where} has"
        problem += f" more than {most}" if most else " any"
        if model and types:
            problem += f" (its types are {', '.join(types)})"
        raise NoHardwareError(problem)

    @property
    def _nodes(self) -> list[client.Nodes]:
        """The partition's nodes, or all of them: a site may route jobs by what they ask for."""
        if isinstance(self._listed, MachineError):
            raise self._listed
        if not self._slurm.partition:
            return self._listed
        wanted = self._slurm.partition.split(",")
        known = {each.partition for each in self._listed}
        for name in set(wanted) - known:
            problem = f"the cluster has no partition {name!r}"
            raise MachineError(problem, suggest(name, known), cause="slurm")
        return [each for each in self._listed if each.partition in wanted]

    @cached_property
    def _listed(self) -> list[client.Nodes] | MachineError:
        try:
            return self._context.with_retries(client.nodes, 2)
        except MachineError as error:
            return error

    def _most_minutes(self) -> int | None:
        """Find the longest time limit of the partitions that a job would go to."""
        usual = [each for each in self._nodes if each.is_default or self._slurm.partition]
        limits = [each.most_minutes for each in usual]
        if None in limits:
            return None
        return max(filter(None, limits), default=None)


def _most_gpus(groups: Sequence[client.Nodes], kind: str, workers: int) -> int:
    """Count the GPUs that so many nodes of one partition each have. No `kind` means any."""

    def gpus(nodes: client.Nodes) -> int:
        return nodes.gpus.get(kind, 0) if kind else sum(nodes.gpus.values())

    seen: Counter[str] = Counter()
    for nodes in sorted(groups, key=gpus, reverse=True):
        seen[nodes.partition] += nodes.count
        if seen[nodes.partition] >= workers:
            return gpus(nodes)
    return 0


def _gpus_on(node: NodeInfo, count: int) -> tuple[str, ...]:
    if len(node.gpus) < count:
        problem = f"Slurm named {len(node.gpus)} of {count} GPUs on {node.name}"
        raise MachineError(problem, "have gres.conf list their files", cause="slurm")
    return node.gpus[:count]


def _attached(allocation: Allocation) -> AttachedDevices:
    """Describe what Slurm has allocated, which is trusted without a probe."""
    devices = allocation.devices
    # Slurm numbers GPUs as nvidia-smi does, and leaves it to the job to make CUDA do the same.
    env = dict(PCI_ORDER) if devices else {}
    env.update(allocation.port_variables())
    env["MATRIXKIT_DEVICES"] = str(allocation.resources.count)
    attachment = Attachment(gpus=tuple(device.id for device in devices))
    lines = [f"gpu {device.id} {device.model or ''}".strip() for device in devices]
    return AttachedDevices(devices, env, attachment, lambda: "\n".join(lines))

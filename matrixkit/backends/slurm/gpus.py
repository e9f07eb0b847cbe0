"""GPUs as Slurm declares them. What it allocates is trusted without a probe."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property

from matrixkit.backends.nvidia import PCI_ORDER
from matrixkit.backends.protocol import AttachedDevices
from matrixkit.backends.resources import Allocation, NoHardwareError, Resources
from matrixkit.backends.slurm import client
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError, suggest
from matrixkit.model.settings import DeviceCount, Settings, Slurm
from matrixkit.model.text import counted


class Gpus:
    def __init__(self, slurm: Slurm, list_nodes: Callable[[], list[client.Nodes]]) -> None:
        self._slurm = slurm
        self._list_nodes = list_nodes

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        count = count or settings.devices
        if settings.accelerator not in (None, "none"):
            count = self.choose(settings, count)[1]
        required = tuple(f"exclusive/slurm/{name}" for name in settings.exclusive)
        return Resources(count=1 if count == "all" else count, required=required, port=True)

    def choose(self, settings: Settings, count: DeviceCount) -> tuple[str, int]:
        """Return Slurm's name for the GPUs' type, which is empty for any, and their number."""
        model = (settings.accelerator or "").partition(":")[2].strip()
        words = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", model)))
        named = re.compile(rf"(?<![a-z0-9]){words}(?![a-z0-9])", re.IGNORECASE)
        offers = [("", sum(each.gpus.values())) for each in self.nodes]
        kinds = [offer for each in self.nodes for offer in each.gpus.items()]
        if model:
            offers = [offer for offer in kinds if named.search(offer[0])]
        kind, most = max(offers, key=lambda offer: offer[1], default=("", 0))
        least = 1 if count == "all" else count
        if most >= least:
            return kind, most if count == "all" else count
        where = f"the partition {self._slurm.partition}" if self._slurm.partition else "the cluster"
        problem = (
            f"needs {counted(least, f'{settings.accelerator} device')}, and no node of {where}"
        )
        problem += f" has more than {most}" if most else " has any"
        types = sorted({name for name, _ in kinds if name})
        if model and types:
            problem += f" (its types are {', '.join(types)})"
        raise NoHardwareError(problem)

    @property
    def nodes(self) -> list[client.Nodes]:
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
            return self._list_nodes()
        except MachineError as error:
            return error

    def most_minutes(self) -> int | None:
        """Find the longest time limit of the partitions that a job would go to."""
        usual = [each for each in self.nodes if each.is_default or self._slurm.partition]
        limits = [each.most_minutes for each in usual]
        if None in limits:
            return None
        return max(filter(None, limits), default=None)

    def attach(self, allocation: Allocation) -> AttachedDevices:
        devices = allocation.devices
        # Slurm numbers GPUs as nvidia-smi does, and leaves it to the job to make CUDA do the same.
        env = dict(PCI_ORDER) if devices else {}
        env.update(allocation.port_variables())
        env["MATRIXKIT_DEVICES"] = str(allocation.resources.count)
        attachment = Attachment(gpus=tuple(device.id for device in devices))
        lines = [f"gpu {device.id} {device.model or ''}".strip() for device in devices]
        return AttachedDevices(devices, env, attachment, lambda: "\n".join(lines))

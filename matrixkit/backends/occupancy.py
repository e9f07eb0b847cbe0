"""Who holds this machine's devices, and who waits. Asking changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from matrixkit.agent.ledger import Entry
from matrixkit.agent.system import System
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.lock_folder import machine_entries
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import Pool

_EXCLUSIVE = "exclusive/"


@dataclass(frozen=True)
class Job:
    """A cell, or a set-up step with devices."""

    name: str
    entry: Entry
    devices: tuple[Device, ...] = ()
    exclusive: tuple[str, ...] = ()


@dataclass
class Occupancy:
    entries: list[Entry]
    devices: list[Device] = field(default_factory=list)
    running: list[Job] = field(default_factory=list)
    waiting: list[Job] = field(default_factory=list)
    # By resource: what uses a GPU without a lease.
    foreign: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def holder(self, device: Device) -> Job | None:
        return next((job for job in self.running if device in job.devices), None)


class _WholeSystem(System):
    def variable(self, name: str) -> str | None:
        # Runs in other shells may hold the GPUs that this one hides.
        return None if name == "CUDA_VISIBLE_DEVICES" else super().variable(name)


def occupancy(pools: Mapping[str, Pool]) -> Occupancy:
    """`pools` are those of the project here. Each live run adds its own."""
    found = Occupancy([])
    devices = {device.resource: device for device in _detect(pools, found)}
    found.entries = machine_entries()
    for entry in found.entries:
        leased = [name for lease in entry.leases for name in lease.resources]
        for resource in (*entry.devices, *leased):
            if not resource.startswith(_EXCLUSIVE):
                pool, _, device_id = resource.partition(":")
                devices.setdefault(resource, Device(pool=pool, id=device_id))
        for lease in entry.leases:
            held = tuple(devices[name] for name in lease.resources if name in devices)
            names = [
                name.removeprefix(_EXCLUSIVE) for name in lease.resources if name not in devices
            ]
            found.running.append(Job(lease.name, entry, held, tuple(names)))
        # An earlier release publishes only the requests that have a ticket.
        queued = dict.fromkeys([*entry.queued, *(request.name for request in entry.waiting)])
        granted = {lease.name for lease in entry.leases}
        found.waiting += [Job(name, entry) for name in queued if name not in granted]
        if entry.problem:
            found.warnings.append(f"a run may hold devices that show as free: {entry.problem}")
    found.devices = sorted(devices.values(), key=lambda each: (each.pool, len(each.id), each.id))
    return found


def _detect(pools: Mapping[str, Pool], found: Occupancy) -> list[Device]:
    hardware = Hardware(pools, _WholeSystem(), note=found.warnings.append)
    devices: list[Device] = []
    for pool in dict.fromkeys(("gpu", "tpu", *pools)):
        try:
            detected = hardware.usable(pool)
            devices += detected
            if pool == "gpu" and any(device.uuid for device in detected):
                found.foreign = hardware.foreign_processes()
        except MachineError as error:
            found.warnings.append(error.problem)
    return devices

"""What a job needs of a machine's devices, and what it gets."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from matrixkit.agent.granting import Request
from matrixkit.executors.protocol import Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device


class NoHardwareError(MachineError):
    """The hardware is absent, as opposed to busy or broken."""

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem, fix, cause="device")


class Fault(str):
    """Why a device is broken. Unlike a foreign process, it is not worth waiting out."""


def faulty_hardware(problem: str) -> MachineError:
    return MachineError(problem, "reset the GPU or restart the machine", cause="device")


class Detected(Struct, frozen=True):
    """What a machine has of one pool."""

    usable: tuple[Device, ...] = ()
    # Why some or all are absent, or cannot be leased.
    remark: str | None = None
    # A sentence for each one that is there but broken.
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class Resources:
    """What a job must lease on this machine."""

    choices: tuple[Device, ...] = ()
    # What the job is told. With no accelerator, nothing stands behind it.
    count: int = 1
    # A privileged container can open all of the choices, however few it asked for.
    whole: bool = False
    # Only neighbouring devices, from a multiple of `count`, work together.
    aligned: bool = False
    # Exclusive names, and devices that a privileged container would expose.
    required: tuple[str, ...] = ()
    port: bool = False
    # How many workers each get `count` of the choices.
    workers: int = 1

    @property
    def leased_count(self) -> int:
        is_part = self.choices and not self.whole
        return self.count * self.workers if is_part else len(self.choices)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*(device.resource for device in self.choices), *self.required)

    @cached_property
    def gpus(self) -> tuple[str, ...]:
        """The choices on which foreign processes can be seen."""
        return tuple(device.resource for device in self.choices if device.uuid)

    def request(
        self, name: str, seconds: float | None, unusable: Collection[str]
    ) -> Request | None:
        """Make the request to the ledger. None while too many of the devices are `unusable`."""
        names = [device.resource for device in self.choices]
        usable = tuple(each for each in names if each not in unusable)
        count = self.leased_count
        if len(usable) < count:
            return None
        starts = range(0, len(names) - count + 1, count) if self.aligned else ()
        groups = tuple(tuple(names[start : start + count]) for start in starts)
        if self.aligned and not any(set(group) <= set(usable) for group in groups):
            return None
        return Request(name, usable, count, groups, self.required, seconds)

    def can_do_without(self, names: Collection[str]) -> bool:
        """Whether enough is left for the job while those resources are taken."""
        if any(name in names for name in self.required):
            return False
        return self.request("", None, names) is not None

    def among(self, resources: Collection[str]) -> tuple[Device, ...]:
        return tuple(device for device in self.choices if device.resource in resources)


@dataclass(frozen=True)
class Allocation:
    """What a machine has granted to one job, until the job's name is released."""

    name: str
    resources: Resources = Resources()
    devices: tuple[Device, ...] = ()
    port: int | None = None
    # What a cell's jobs start from, for a machine that needs it to attach. A set-up step has none.
    snapshot: Snapshot | None = None

    def port_variables(self) -> dict[str, str]:
        """torch.distributed reads the first, and torchrun only the second."""
        names = ("MASTER_PORT", "PET_MASTER_PORT")
        return dict.fromkeys(names, str(self.port)) if self.port else {}

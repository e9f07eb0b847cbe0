"""A VM's devices: planned from its type before it exists, and then held to what it has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrixkit.agent.system import System
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.resources import Detected, NoHardwareError
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import Pool, Settings
from matrixkit.model.tpu_vm import Shape


@dataclass(frozen=True)
class OnEachWorker(Attachment):
    workers: tuple[Attachment, ...] = ()


class Ordered(Hardware):
    """What each worker will have. Nothing is probed."""

    def __init__(self, pools: Mapping[str, Pool], tpu_type: str, shape: Shape) -> None:
        super().__init__(pools, System(), f"{'each worker of ' * (shape.workers > 1)}a {tpu_type}")
        self._shape = shape

    def _detect(self, pool: str) -> Detected:
        if (declared := self._pools.get(pool)) is not None:
            return Detected(tuple(Device(pool=pool, id=each) for each in declared.ids))
        count = self._shape.chips if pool == "tpu" else 0
        chips = (Device(pool=pool, id=str(n), model=self._shape.model) for n in range(count))
        return Detected(tuple(chips))


def verify_devices(
    devices: Sequence[Device], planned: Ordered, workers: Sequence[Hardware], vm_name: str
) -> None:
    """Raise unless each worker has what was planned. Such a VM is broken: no cell is skipped."""
    if not devices:
        return
    everything = Settings(accelerator=devices[0].pool, devices="all")
    expected = planned.resolve(everything).choices
    try:
        found = parallel_map(workers, lambda each: each.resolve(everything).choices)
    except NoHardwareError:
        found = [()]
    for actual in found:
        if actual != expected:
            raise MachineError(
                f"a worker of {vm_name} has {_listed(actual)}, not {_listed(expected)}",
                "check that version under tpu_vm suits its type",
                cause="device",
            )


def _listed(devices: Sequence[Device]) -> str:
    return f"{len(devices)} × {devices[0].model or devices[0].pool}" if devices else "no device"

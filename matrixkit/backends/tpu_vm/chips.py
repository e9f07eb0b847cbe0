"""A VM's devices: planned from its type before it exists, and then held to what it has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrixkit.agent.system import System
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.protocol import Devices
from matrixkit.backends.resources import Allocation, Detected, NoHardwareError, Resources
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings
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


class Chips:
    def __init__(self, ordered: Ordered, workers: Sequence[Devices], vm: Vm) -> None:
        self._ordered, self._workers, self._vm = ordered, workers, vm

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        return self._ordered.resolve(settings, count)

    def attachment(self, devices: Sequence[Device]) -> Attachment:
        with self._vm.watched():
            self._verify(devices)
            return OnEachWorker(workers=tuple(each.attachment(devices) for each in self._workers))

    def variables(
        self, held: Allocation, resources: Resources, settings: Settings
    ) -> dict[str, str]:
        with self._vm.watched():
            self._verify(held.devices)
            return self._workers[0].variables(held, resources, settings)

    def facts(self, settings: Settings) -> dict[str, str]:
        assert settings.tpu_vm
        with self._vm.watched():
            found = self._workers[0].facts(settings)
        return {**found, "tpu_vm": f"{settings.tpu_vm.type} {settings.tpu_vm.version}"}

    def strangers(self) -> dict[str, str]:
        """Nobody else has its key."""
        return {}

    def state(self, devices: Sequence[Device]) -> str:
        return self._workers[0].state(devices)

    def _verify(self, devices: Sequence[Device]) -> None:
        """A VM that lacks what was ordered is broken. Its cells must not be skipped."""
        if not devices:
            return
        everything = Settings(accelerator=devices[0].pool, devices="all")
        ordered = self._ordered.resolve(everything).choices
        try:
            found = parallel_map(self._workers, lambda each: each.resolve(everything).choices)
        except NoHardwareError:
            found = [()]
        if wrong := [each for each in found if each != ordered]:
            raise MachineError(
                f"a worker of {self._vm.name} has {_listed(wrong[0])}, not {_listed(ordered)}",
                "check that version under tpu_vm suits its type",
                cause="device",
            )


def _listed(devices: Sequence[Device]) -> str:
    return f"{len(devices)} × {devices[0].model or devices[0].pool}" if devices else "no device"

"""This machine's devices: what a cell needs of them, and how it reaches those that it gets."""

from __future__ import annotations

import os
import platform
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from matrixkit.agent.granting import Request
from matrixkit.executors.protocol import Attachment
from matrixkit.machines import nvidia, tpu
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings
from matrixkit.model.text import counted

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


class NoHardwareError(MachineError):
    """The hardware is absent, as opposed to busy or broken."""

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem, fix, cause="device")


@dataclass(frozen=True)
class Needs:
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

    @property
    def leased_count(self) -> int:
        return self.count if self.choices and not self.whole else len(self.choices)

    @cached_property
    def resources(self) -> tuple[str, ...]:
        return (*(device.resource for device in self.choices), *self.required)

    @cached_property
    def gpus(self) -> tuple[str, ...]:
        """The choices on which strangers can be seen."""
        return tuple(device.resource for device in self.choices if device.uuid)

    def request(
        self, name: str, seconds: float | None, unusable: Collection[str]
    ) -> Request | None:
        """None while too many of the devices are in strangers' hands."""
        names = [device.resource for device in self.choices]
        usable = tuple(each for each in names if each not in unusable)
        count = self.leased_count
        if len(usable) < count:
            return None
        starts = range(0, len(names) - count + 1, count) if self.aligned else ()
        groups = tuple(tuple(names[start : start + count]) for start in starts)
        return Request(name, usable, count, groups, self.required, seconds)

    def among(self, resources: Collection[str]) -> tuple[Device, ...]:
        return tuple(device for device in self.choices if device.resource in resources)


@dataclass(frozen=True)
class Held:
    """What a job has leased."""

    devices: tuple[Device, ...] = ()
    port: int | None = None
    # Descriptors that keep the lease alive for as long as the job's processes live.
    locks: tuple[int, ...] = ()


class LocalMachine:
    def __init__(self, pools: Mapping[str, Pool], system: Path = Path("/")) -> None:
        self._pools = pools
        self._system = system
        self._found: dict[str, tuple[Sequence[Device], str | None] | MachineError] = {}
        self._gpus = nvidia.Gpus()
        self._tpus = tpu.Tpus()
        self._lock = threading.Lock()

    @property
    def cpus(self) -> int:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def needs(self, settings: Settings, count: DeviceCount | None = None) -> Needs:
        """For a cell, or for a set-up step of it that names its own `count`."""
        count = count or settings.devices
        required = [f"exclusive/{name}" for name in settings.exclusive]
        pool, _, model = (settings.accelerator or "none").partition(":")
        network = settings.docker.get("network_mode", settings.network)
        needs = Needs(
            count=1 if count == "all" else count,
            whole=settings.privileged and settings.in_container,
            port=not settings.in_container or str(network).startswith(("host", "container:")),
        )
        if pool != "none":
            choices = self._enough(pool, model.strip(), count)
            needs = replace(needs, choices=choices, count=len(choices) if count == "all" else count)
        if self._is_tpu(needs.choices):
            if needs.leased_count not in (*tpu.BOUNDS, len(needs.choices)):
                raise NoHardwareError(
                    f"a TPU host cannot be split into {needs.count} chips", "use 1, 2, 4 or all"
                )
            needs = replace(needs, aligned=True, port=needs.port or network is None)
        if needs.whole:
            required += [each for each in self._every_resource() if each not in needs.resources]
        return replace(needs, required=tuple(required))

    def attachment(self, devices: Sequence[Device]) -> Attachment:
        # On the host nothing hides a device but its variable, so those of other pools are empty.
        hidden = {pool.env: "" for pool in self._pools.values() if pool.env}
        if not devices:
            return Attachment(env=hidden)
        if (declared := self._pools.get(devices[0].pool)) is not None:
            ids = [device.id for device in devices]
            env = {declared.env: ",".join(ids)} if declared.env else {}
            files = dict.fromkeys(path for each in ids for path in _files(declared, each))
            return Attachment(env={**hidden, **env}, files=tuple(files))
        if self._is_tpu(devices):
            attachment = self._tpus.attachment(devices)
        else:
            attachment = Attachment(
                gpus=tuple(str(each.uuid) for each in devices), lock_memory=True
            )
            # A declared pool, such as one of MIG instances, may share these with real GPUs.
            hidden = {name: "" for name in hidden if name not in _GPU_VARIABLES}
        return replace(attachment, env={**hidden, **attachment.env})

    def variables(self, held: Held, needs: Needs, settings: Settings) -> dict[str, str]:
        """Variables that `env` may replace."""
        port = {"MASTER_PORT": str(held.port)} if held.port else {}
        framework = self._platform_variables(held.devices, settings)
        return {**framework, **port, "MATRIXKIT_DEVICES": str(needs.count)}

    def _platform_variables(self, devices: Sequence[Device], settings: Settings) -> dict[str, str]:
        if self._is_tpu(devices):
            return self._tpus.defaults(len(devices))
        if not settings.in_container:
            with suppress(MachineError):
                if self._is_tpu(self._devices("tpu")[0]):
                    # Or JAX would take every chip of the machine, leased or not.
                    return {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}
        return {}

    def facts(self, settings: Settings) -> dict[str, str]:
        """What a cell takes from the machine, which no record can restore."""
        system = f"{platform.system()} {platform.release()}"
        python = {} if settings.in_container else {"python": platform.python_version()}
        return {"system": system, "architecture": platform.machine(), **python}

    def strangers(self) -> dict[str, str]:
        """What runs on each GPU that is not idle, by resource name."""
        return {f"gpu:{uuid}": user for uuid, user in nvidia.in_use().items()}

    def state(self, devices: Sequence[Device]) -> str:
        if uuids := [device.uuid for device in devices if device.uuid]:
            return nvidia.state(uuids)
        lines = [f"{device.pool} {device.id} {device.model or ''}".strip() for device in devices]
        for path in self.attachment(devices).files:
            lines.append(f"{path} {'is present' if self._exists(path) else 'has gone'}")
        return "\n".join(lines)

    def _is_tpu(self, devices: Sequence[Device]) -> bool:
        return bool(devices) and devices[0].pool == "tpu" and "tpu" not in self._pools

    def _enough(self, pool: str, model: str, count: DeviceCount) -> tuple[Device, ...]:
        devices, remark = self._devices(pool)
        # As a whole word, or A10 would match an A100.
        named = re.compile(rf"(?<![a-z0-9]){re.escape(model)}(?![a-z0-9])", re.IGNORECASE)
        choices = tuple(each for each in devices if not model or named.search(each.model or ""))
        least = 1 if count == "all" else count
        if len(choices) >= least:
            return choices
        if len(choices) < len(devices):
            remark = "it has " + ", ".join(sorted({each.model or pool for each in devices}))
        wanted = counted(least, f"{pool}:{model} device" if model else f"{pool} device")
        raise NoHardwareError(
            f"needs {wanted}, and this machine has {len(choices) or 'none'}"
            + (f" ({remark})" if remark else "")
        )

    def _every_resource(self) -> list[str]:
        """Also the GPUs that are hidden from this run, and which another may be using."""
        found: list[str] = []
        for pool in dict.fromkeys(("gpu", "tpu", *self._pools)):
            with suppress(MachineError):
                found += [device.resource for device in self._devices(pool)[0]]
        return list(dict.fromkeys([*found, *(f"gpu:{uuid}" for uuid in self._gpus.installed)]))

    def _devices(self, pool: str) -> tuple[Sequence[Device], str | None]:
        with self._lock:
            if pool not in self._found:
                try:
                    self._found[pool] = self._detect(pool)
                except MachineError as error:
                    self._found[pool] = error
        if isinstance(found := self._found[pool], MachineError):
            raise found
        return found

    def _detect(self, pool: str) -> tuple[Sequence[Device], str | None]:
        if (declared := self._pools.get(pool)) is not None:
            absent = {
                each: path
                for each in declared.ids
                for path in _files(declared, each)
                if not self._exists(path)
            }
            present = [Device(pool=pool, id=each) for each in declared.ids if each not in absent]
            return present, next((f"{path} does not exist" for path in absent.values()), None)
        if pool == "gpu":
            self._gpus = nvidia.detect()
            return self._gpus.usable, self._gpus.remark
        self._tpus = tpu.detect(self._system)
        return self._tpus.chips, None

    def _exists(self, path: str) -> bool:
        return os.path.exists(self._system / path[1:])


def _files(pool: Pool, device_id: str) -> list[str]:
    return [path.replace("{id}", device_id) for path in pool.files]

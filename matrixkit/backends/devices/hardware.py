"""A machine's devices: what a cell needs of them, and how it reaches those that it gets."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from matrixkit.agent.system import System
from matrixkit.backends.devices import nvidia, tpu
from matrixkit.backends.protocol import AttachedDevices
from matrixkit.backends.resources import (
    Allocation,
    Detected,
    NoHardwareError,
    Resources,
    faulty_hardware,
)
from matrixkit.executors.multi_node.executor import PerWorkerAttachment
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings
from matrixkit.model.text import counted
from matrixkit.model.workers import Master

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
# With any of these options, DeepSpeed's launcher drops CUDA_VISIBLE_DEVICES and counts from GPU 0.
_OWN_CHOICE_OF_GPUS = re.compile(
    r"(?<![\w-])deepspeed (?:\\\n|[^\n;&|])*?"
    r"(--(?:num_gpus|num_accelerators|num_nodes|include|exclude))\b"
)


class Hardware:
    def __init__(
        self,
        pools: Mapping[str, Pool],
        system: System,
        name: str = "this machine",
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`note` tells the user something once."""
        self._note = note
        self._name = name
        self._pools = pools
        self._system = system
        self._found: dict[str, Detected | MachineError] = {}
        self._gpus = nvidia.Gpus(system, lambda text: note(f"{name}: {text}"))
        self._tpus = tpu.Tpus()
        self._lock = threading.Lock()

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        """For a cell, or for a set-up step of it that names its own `count`."""
        # Set-up runs once, and each worker of a TPU slice has a machine of its own.
        workers = 1 if count or settings.tpu_vm else settings.nodes
        count = count or settings.devices
        required = [f"exclusive/{name}" for name in settings.exclusive]
        pool, model = settings.pool, settings.device_model
        network = settings.docker.get("network_mode", settings.network)
        resources = Resources(
            count=1 if count == "all" else count,
            whole=settings.privileged and settings.in_container,
            port=not settings.in_container or str(network).startswith(("host", "container:")),
            workers=workers,
        )
        if pool != "none":
            choices = self._enough(pool, model.strip(), resources.count, workers)
            each = len(choices) // workers if count == "all" else count
            resources = replace(resources, choices=choices, count=each)
        if self._is_tpu(resources.choices):
            part = resources.count if workers > 1 else resources.leased_count
            if part not in (*tpu.BOUNDS, len(resources.choices)):
                raise NoHardwareError(
                    f"a TPU host cannot be split into {resources.count} chips", "use 1, 2, 4 or all"
                )
            resources = replace(resources, aligned=True, port=resources.port or network is None)
        if resources.whole:
            required += [each for each in self._every_resource() if each not in resources.names]
        return replace(resources, required=tuple(required))

    def attach(self, allocation: Allocation, settings: Settings) -> AttachedDevices:
        devices = allocation.devices
        if allocation.resources.workers == 1:
            env, attachment = self.variables(allocation, settings), self.attachment(devices)
        else:
            first = replace(allocation, devices=devices[: allocation.resources.count])
            env, attachment = self.variables(first, settings), self._for_workers(allocation)
        return AttachedDevices(devices, env, attachment, partial(self.state, devices))

    def _for_workers(self, allocation: Allocation) -> PerWorkerAttachment:
        """Give each worker its own part of the devices."""
        resources = allocation.resources
        attachments = []
        for worker in range(resources.workers):
            own = allocation.devices[worker * resources.count :][: resources.count]
            attachment = self.attachment(own)
            uuids = ",".join(device.uuid for device in own if device.uuid)
            if resources.whole and uuids:
                # A privileged container can open every GPU, and each worker would take the first.
                env = {"CUDA_VISIBLE_DEVICES": uuids, **attachment.env}
                attachment = replace(attachment, env=env)
            attachments.append(attachment)
        master = Master.on_loopback(allocation.port)
        return PerWorkerAttachment(workers=tuple(attachments), master=master)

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
            attachment = self._gpus.attachment(devices)
            # A declared pool, such as one of MIG instances, may share these with real GPUs.
            hidden = {name: "" for name in hidden if name not in _GPU_VARIABLES}
        return replace(attachment, env={**hidden, **attachment.env})

    def variables(self, allocation: Allocation, settings: Settings) -> dict[str, str]:
        """Variables that `env` may replace."""
        if not settings.in_container and any(device.uuid for device in allocation.devices):
            self._warn_about_host_gpus(allocation.devices, settings)
        framework = self._platform_variables(allocation.devices, settings)
        return {
            **framework,
            **allocation.port_variables(),
            "MATRIXKIT_DEVICES": str(allocation.resources.count),
        }

    def _warn_about_host_gpus(self, devices: Sequence[Device], settings: Settings) -> None:
        self._gpus.warn_if_named_by_uuid(devices)
        text = "\n".join(command for script in settings.scripts for command in script)
        found = _OWN_CHOICE_OF_GPUS.search(text)
        if found and len(devices) < len(self._gpus.installed):
            self._note(
                f"deepspeed {found[1]} ignores CUDA_VISIBLE_DEVICES, so a host cell can land on "
                "GPUs that it has not leased. Drop the option, or run the cell in a container"
            )

    def _platform_variables(self, devices: Sequence[Device], settings: Settings) -> dict[str, str]:
        if self._is_tpu(devices):
            return self._tpus.defaults(len(devices))
        # Such a container may have the chips without `accelerator`, and must not move to the CPU.
        opens_devices = settings.privileged or "devices" in settings.docker
        if settings.in_container and opens_devices:
            return {}
        return tpu.CPU_ONLY if self._has_tpu_chips else {}

    @cached_property
    def _has_tpu_chips(self) -> bool:
        return "tpu" not in self._pools and tpu.has_chips(self._system)

    def facts(self, settings: Settings) -> dict[str, str]:
        """What a cell takes from the machine, which no record can restore."""
        found = self._system.facts()
        if settings.in_container or settings.python:
            del found["python"]
        return found

    def usable(self, pool: str) -> tuple[Device, ...]:
        return self._devices(pool).usable

    def foreign_processes(self) -> dict[str, str]:
        """What runs on each GPU that is not idle, or its Fault, by resource name."""
        return self._gpus.in_use(self._devices("gpu").usable)

    def state(self, devices: Sequence[Device]) -> str:
        if uuids := [device.uuid for device in devices if device.uuid]:
            return self._gpus.state(uuids)
        lines = [f"{device.pool} {device.id} {device.model or ''}".strip() for device in devices]
        files = list(self.attachment(devices).files)
        gone = self._absent(files)
        lines += [f"{path} {'has gone' if path in gone else 'is present'}" for path in files]
        return "\n".join(lines)

    def _is_tpu(self, devices: Sequence[Device]) -> bool:
        return bool(devices) and devices[0].pool == "tpu" and "tpu" not in self._pools

    def _enough(self, pool: str, model: str, count: int, workers: int) -> tuple[Device, ...]:
        detected = self._devices(pool)
        devices, remark = detected.usable, detected.remark
        # As a whole word, or A10 would match an A100.
        named = re.compile(rf"(?<![a-z0-9]){re.escape(model)}(?![a-z0-9])", re.IGNORECASE)
        choices = tuple(each for each in devices if not model or named.search(each.model or ""))
        least = count * workers
        if len(choices) >= least:
            return choices
        if len(choices) < len(devices):
            remark = "it has " + ", ".join(sorted({each.model or pool for each in devices}))
        wanted = counted(least, f"{pool}:{model} device" if model else f"{pool} device")
        if workers > 1:
            wanted += f" for {workers} workers"
        problem = f"needs {wanted}, and {self._name} has {len(choices) or 'none'}"
        # A broken device may not tell its model, so it counts for any.
        if len(choices) + len(detected.faults) >= least:
            raise faulty_hardware(f"{problem} in working order: {'; '.join(detected.faults)}")
        raise NoHardwareError(problem + (f" ({remark})" if remark else ""))

    def _every_resource(self) -> list[str]:
        """Also the GPUs that are hidden from this run, and which another may be using."""
        found: list[str] = []
        for pool in dict.fromkeys(("gpu", "tpu", *self._pools)):
            with suppress(MachineError):
                found += [device.resource for device in self._devices(pool).usable]
        return list(dict.fromkeys([*found, *(f"gpu:{uuid}" for uuid in self._gpus.installed)]))

    def _devices(self, pool: str) -> Detected:
        with self._lock:
            if pool not in self._found:
                try:
                    self._found[pool] = self._detect(pool)
                except MachineError as error:
                    self._found[pool] = error
        if isinstance(found := self._found[pool], MachineError):
            raise found
        return found

    def _detect(self, pool: str) -> Detected:
        if (declared := self._pools.get(pool)) is not None:
            gone = self._absent([path for each in declared.ids for path in _files(declared, each)])
            absent = {e: path for e in declared.ids for path in _files(declared, e) if path in gone}
            present = [Device(pool=pool, id=each) for each in declared.ids if each not in absent]
            remark = next((f"{path} does not exist" for path in absent.values()), None)
            return Detected(tuple(present), remark)
        if pool == "gpu":
            return self._gpus.detect()
        self._tpus = tpu.detect(self._system)
        return Detected(self._tpus.chips)

    def _absent(self, paths: list[str]) -> list[str]:
        return self._system.absent(paths) if paths else []


def _files(pool: Pool, device_id: str) -> list[str]:
    return [path.replace("{id}", device_id) for path in pool.files]

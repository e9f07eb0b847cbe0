"""What a cell requires of any machine: devices, a shell or images."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from matrixkit.agent.system import System
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.protocol import Diagnostic, State
from matrixkit.backends.resources import Fault
from matrixkit.config.lock import read_lock
from matrixkit.executors.docker import dockerfile
from matrixkit.executors.host import interpreters
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Pool, Settings
from matrixkit.model.shell import script


class DeviceCheck:
    def __init__(self, hardware: Hardware, notes: Sequence[str] = ()) -> None:
        """`notes` is where `hardware` puts what a run would say about its GPUs."""
        self._hardware = hardware
        self._notes = notes
        self._foreign_processes = cache(hardware.foreign_processes)

    @classmethod
    def probing(cls, pools: Mapping[str, Pool], system: System, name: str) -> DeviceCheck:
        notes: list[str] = []
        return cls(Hardware(pools, system, name, notes.append), notes)

    def check(self, settings: Settings) -> list[Diagnostic]:
        """Say which devices the cell could get, or why it could get none."""
        try:
            for step in settings.setup:
                if step.devices:
                    self._hardware.resolve(settings, step.devices)
            resources = self._hardware.resolve(settings)
            busy = self._foreign_processes() if resources.gpus else {}
        except MachineError as error:
            return [Diagnostic.from_error("devices", error)]
        found = []
        if resources.gpus:
            for note in self._notes:
                found.append(Diagnostic("devices", note, State.WARNING, "reset or replace the GPU"))
        models = Counter(device.model or device.pool for device in resources.choices)
        for model, count in models.items():
            found.append(Diagnostic("devices", f"{count} × {model}"))
        for device in resources.choices:
            user = busy.get(device.resource)
            if user and not isinstance(user, Fault):
                text = f"GPU {device.id} is in use by {user}"
                fix = "nothing, if that is a run of matrixkit; else cells wait for busy_timeout"
                found.append(Diagnostic("devices", text, State.WARNING, fix))
        return found


def models_are_copied(machine: str) -> Diagnostic:
    return Diagnostic("models", f"they are fetched here, and copied to {machine}")


def needs_nvidia_runtime(settings: Settings, pools: Mapping[str, Pool]) -> bool:
    return settings.pool == "gpu" and "gpu" not in pools


def shell_program(settings: Settings) -> str:
    return script(settings.run, settings.shell, pipefail=False).program[0]


def python(settings: Settings) -> list[Diagnostic]:
    """Say which of this machine's Pythons a host cell would get, if it names one."""
    if not settings.python:
        return []
    try:
        found = interpreters.find(settings.python)
    except MachineError as error:
        return [Diagnostic.from_error("python", error)]
    return [Diagnostic("python", f"Python {found.version} is at {found.path}")]


def required_images(settings: Settings, root: Path) -> list[str]:
    """List the cell's image, or those that its Dockerfile starts from, as the lock pins them."""
    references = [settings.image] if settings.image else []
    if build := settings.image_build:
        references = dockerfile.needed_bases(dockerfile.in_checkout(root, build), build)
    lock = read_lock(root)
    return [lock.pinned(reference) for reference in references]

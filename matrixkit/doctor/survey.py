"""What there is to see on the machine that a cell's settings name."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from matrixkit.agent.locks import DEFAULT_FOLDER
from matrixkit.agent.system import System
from matrixkit.backends.checks import probe
from matrixkit.backends.checks.diagnostic import Diagnostic, State
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.resources import Fault
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings, Ssh, TpuVm
from matrixkit.model.shell import script
from matrixkit.model.tpu_vm import shape_of
from matrixkit.plan.project import Project

if TYPE_CHECKING:
    from matrixkit.backends.checks.engine import Containers
    from matrixkit.backends.ssh.check import Board

# A board's default. `agent.folder_posix` has it too, but cannot be imported on Windows.
_POSIX_LOCKS = "/tmp/matrixkit-locks"


class Survey:
    def __init__(self, project: Project) -> None:
        self._project, self._pools = project, project.config.accelerators
        self._notes: dict[Hardware, list[str]] = {}
        self._hardware = self._watched(System(), "this machine")
        self._containers: Containers | None = None
        self._foreign_processes = cache(Hardware.foreign_processes)
        self._boards = cache(self._visit)
        self._reports: dict[Hashable, list[Diagnostic]] = {}

    def signs(self, settings: Settings) -> Iterator[Diagnostic]:
        if os.name == "nt" and (settings.ssh or settings.slurm or settings.tpu_vm):
            text = "other machines cannot be reached from Windows"
            return iter(
                [Diagnostic("machine", text, State.BROKEN, "run matrixkit on Linux, or in WSL")]
            )
        if settings.ssh:
            return self._on_board(settings, settings.ssh)
        if settings.tpu_vm:
            return self._in_cloud(settings, settings.tpu_vm)
        if settings.slurm:
            return self._on_cluster(settings)
        return self._here(settings)

    def upkeep(self) -> Iterator[Diagnostic]:
        """Of this machine, which keeps the record wherever the cells run."""
        yield from map(Diagnostic.of, probe.folders(str(self._project.state), DEFAULT_FOLDER))
        if self._containers:
            yield from self._containers.upkeep()

    def _here(self, settings: Settings) -> Iterator[Diagnostic]:
        yield from (devices := self._devices(self._hardware, settings))
        if any(sign.is_absence for sign in devices):
            return
        if not settings.in_container:
            yield from map(Diagnostic.of, probe.shell(_program(settings)))
            return
        from matrixkit.backends.checks.engine import Containers

        self._containers = self._containers or Containers(self._project.root)
        yield from self._containers.signs(settings, on_gpus=self._is_on_gpus(settings))

    def _on_board(self, settings: Settings, target: Ssh) -> Iterator[Diagnostic]:
        from matrixkit.backends.checks.engine import images_named

        if isinstance(visit := self._boards(target), Diagnostic):
            yield visit
            return
        board, hardware = visit
        yield Diagnostic("machine", f"{target.host} lets this user in, and has Python")
        yield from (sign.on(target.host) for sign in self._devices(hardware, settings))
        try:
            seen = [*board.probe("folders", target.dir, _POSIX_LOCKS)]
            if settings.in_container:
                images = images_named(settings, self._project.root)
                seen += board.probe("engine", images, self._is_on_gpus(settings))
                seen += board.probe("mounts", [mount.source for mount in settings.mounts])
            else:
                seen += board.probe("shell", _program(settings))
        except MachineError as error:
            yield Diagnostic.from_error("machine", error)
            return
        yield from (Diagnostic.of(each).on(target.host) for each in seen)

    def _in_cloud(self, settings: Settings, wanted: TpuVm) -> Iterator[Diagnostic]:
        from matrixkit.backends.tpu_vm.machine import PlannedHardware
        from matrixkit.backends.tpu_vm.readiness import readiness

        if (zone := (wanted.project, wanted.zone)) not in self._reports:
            self._reports[zone] = list(map(_reported, readiness(settings, self._project.root)))
        yield from self._reports[zone]
        if shape := shape_of(wanted.type):
            devices = self._devices(PlannedHardware(self._pools, wanted.type, shape), settings)
            yield from (sign.on(f"a new {wanted.type}") for sign in devices)

    def _on_cluster(self, settings: Settings) -> Iterator[Diagnostic]:
        from matrixkit.backends.slurm.readiness import readiness

        # So that the controller is not asked again for every cell.
        asked = (settings.slurm, settings.accelerator, settings.devices, settings.in_container)
        if asked not in self._reports:
            self._reports[asked] = list(map(_reported, readiness(settings)))
        yield from self._reports[asked]

    def _visit(self, target: Ssh) -> tuple[Board, Hardware] | Diagnostic:
        from matrixkit.backends.ssh.check import Board

        board = Board(target, self._project.root)
        try:
            board.log_in()
        except MachineError as error:
            return Diagnostic.from_error("machine", error)
        return board, self._watched(board, "it")

    def _watched(self, system: System, name: str) -> Hardware:
        """A machine's devices, with what a run would say about them kept in `_notes`."""
        notes: list[str] = []
        hardware = Hardware(self._pools, system, name, notes.append)
        self._notes[hardware] = notes
        return hardware

    def _is_on_gpus(self, settings: Settings) -> bool:
        return (settings.accelerator or "").partition(":")[0] == "gpu" and "gpu" not in self._pools

    def _devices(self, hardware: Hardware, settings: Settings) -> list[Diagnostic]:
        try:
            for step in settings.setup:
                if step.devices:
                    hardware.resolve(settings, step.devices)
            resources = hardware.resolve(settings)
            busy = self._foreign_processes(hardware) if resources.gpus else {}
        except MachineError as error:
            return [Diagnostic.from_error("devices", error)]
        kinds = Counter(each.model or each.pool for each in resources.choices)
        fix = "nothing, if that is a run of matrixkit; else cells wait for busy_timeout"
        notes = dict.fromkeys(self._notes[hardware]) if resources.gpus else {}
        return [
            *(
                Diagnostic("devices", note, State.WARNING, "reset or replace the GPU")
                for note in notes
            ),
            *(Diagnostic("devices", f"{count} × {kind}") for kind, count in kinds.items()),
            *(
                Diagnostic("devices", f"GPU {each.id} is in use by {user}", State.WARNING, fix)
                for each in resources.choices
                if (user := busy.get(each.resource)) and not isinstance(user, Fault)
            ),
        ]


def _reported(said: str | MachineError) -> Diagnostic:
    if isinstance(said, str):
        return Diagnostic("machine", said)
    # What `clean` would remove stops no run.
    if "matrixkit clean" in (said.fix or ""):
        return Diagnostic("leftovers", said.problem, State.WARNING, said.fix)
    return Diagnostic.from_error("machine", said)


def _program(settings: Settings) -> str:
    return script(settings.run, settings.shell, pipefail=False).program[0]

"""Whether cells could run here. Nothing is changed, and only what they name is contacted."""

from __future__ import annotations

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Literal

from matrixkit.advise import folders
from matrixkit.advise.signs import Sign, State
from matrixkit.agent.system import System
from matrixkit.machines.hardware import Hardware
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script
from matrixkit.plan.project import Project

if TYPE_CHECKING:
    from matrixkit.advise.containers import Containers

Level = Literal["ok", "note", "warning", "problem"]


@dataclass
class Finding:
    sign: Sign
    level: Level = "ok"
    # Those that it hinders.
    cells: dict[str, None] = field(default_factory=dict)


class Doctor:
    def __init__(self, project: Project, *, strict: bool) -> None:
        self._project, self._strict = project, strict
        self._hardware = Hardware(project.config.accelerators, System())
        self._strangers = cache(Hardware.strangers)
        self._findings: dict[Sign, Finding] = {}
        self._seen: dict[int, list[Sign]] = {}
        self._needs_engine = False

    def examine(self, cells: Sequence[Cell]) -> list[Finding]:
        alike: dict[Hashable, list[Cell]] = defaultdict(list)
        for cell in cells:
            if not cell.is_idle:
                alike[tuple((s.runtime, s.runtime_name, s.accelerator) for s in cell.variants)] += [
                    cell
                ]
        runnable = sum(self._examine_alike(group) for group in alike.values())
        if cells and not runnable:
            fix = "provide what they need, or select others; a run would give no verdict"
            self._add([Sign("cells", "none of them would run here", State.BROKEN, fix)])
        self._add(folders.signs(self._project.state))
        self._add(self._webhooks())
        if self._needs_engine:
            self._add(self._containers.upkeep())
        areas = list(dict.fromkeys(sign.area for sign in self._findings))
        return sorted(self._findings.values(), key=lambda each: areas.index(each.sign.area))

    def _examine_alike(self, cells: list[Cell]) -> int:
        """Chooses among their runtimes as a run does. Returns how many are not just skipped."""
        variants = cells[0].variants
        obstacles: list[Sign] = []
        for number in range(len(variants) if len(variants) > 1 and not self._strict else 0):
            absences = [self._absence(cell.variants[number]) for cell in cells]
            if not all(absences):
                break
            obstacles += filter(None, absences[:1])
        chosen = len(obstacles)
        if chosen == len(variants):
            chosen = next((n for n, o in enumerate(obstacles) if o.state is State.NO_HARDWARE), 0)
        for number, obstacle in enumerate(obstacles):
            if number != chosen:
                text = f"{variants[number].runtime} is passed over: {obstacle.text}"
                self._record(Sign("runtime", text, fix=obstacle.fix), "note", cells)
        runnable = 0
        for cell in cells:
            if (settings := cell.variants[chosen]).skip is None:
                signs = self._signs(settings)
                self._add(signs, [cell])
                runnable += self._strict or all(s.state is not State.NO_HARDWARE for s in signs)
        return runnable

    def _add(self, signs: Iterable[Sign], cells: Sequence[Cell] = ()) -> None:
        for sign in signs:
            # For want of hardware, a cell is only skipped.
            is_mild = sign.state is State.NO_HARDWARE and not self._strict
            if sign.state is State.FINE:
                self._record(sign, "ok", ())
            else:
                is_mild = is_mild or sign.state is State.DOUBTFUL
                self._record(sign, "warning" if is_mild else "problem", cells)

    def _record(self, sign: Sign, level: Level, cells: Sequence[Cell]) -> None:
        finding = self._findings.setdefault(sign, Finding(sign, level))
        finding.cells |= dict.fromkeys(cell.id for cell in cells)

    def _absence(self, settings: Settings) -> Sign | None:
        return next((sign for sign in self._signs(settings) if sign.is_absence), None)

    def _signs(self, settings: Settings) -> list[Sign]:
        if id(settings) not in self._seen:
            self._seen[id(settings)] = list(self._look(settings))
        return self._seen[id(settings)]

    def _look(self, settings: Settings) -> Iterator[Sign]:
        devices = list(self._devices(self._hardware, settings))
        yield from devices
        if any(sign.state is State.NO_HARDWARE for sign in devices):
            return
        if settings.in_container:
            self._needs_engine = True
            pool = (settings.accelerator or "").partition(":")[0]
            on_gpus = pool == "gpu" and pool not in self._project.config.accelerators
            yield from self._containers.signs(settings, on_gpus=on_gpus)
        else:
            yield from _host_programs(settings)
        for name in settings.all_secrets:
            yield _variable("secret", name, State.BROKEN, f"export {name} before the run")

    def _devices(self, hardware: Hardware, settings: Settings) -> Iterator[Sign]:
        try:
            for step in settings.setup:
                if step.devices:
                    hardware.needs(settings, step.devices)
            needs = hardware.needs(settings)
            busy = self._strangers(hardware) if needs.gpus else {}
        except MachineError as error:
            yield Sign.of_error("devices", error)
            return
        for kind, count in Counter(each.model or each.pool for each in needs.choices).items():
            yield Sign("devices", f"{count} × {kind}")
        for device in needs.choices:
            if user := busy.get(device.resource):
                fix = "nothing, if that is a run of matrixkit; else cells wait for busy_timeout"
                yield Sign("devices", f"GPU {device.id} is in use by {user}", State.DOUBTFUL, fix)

    def _webhooks(self) -> Iterator[Sign]:
        for webhook in self._project.config.notify:
            for name in webhook.variables:
                fix = f"export {name} where 'matrixkit notify' runs"
                yield _variable("webhook", name, State.DOUBTFUL, fix)

    @cached_property
    def _containers(self) -> Containers:
        from matrixkit.advise.containers import Containers

        return Containers(self._project.root)


def _host_programs(settings: Settings) -> Iterator[Sign]:
    program = script(settings.run, settings.shell, pipefail=False).program[0]
    # A host cell's Python is that of its own virtual environment.
    if program != "python" and not shutil.which(program):
        yield Sign("shell", f"{program} is not on PATH", State.BROKEN, "install it, or set shell")


def _variable(area: str, name: str, if_unset: State, fix: str) -> Sign:
    if os.environ.get(name, "").strip():
        return Sign(area, f"{name} is set")
    return Sign(area, f"{name} is unset or empty", if_unset, fix)

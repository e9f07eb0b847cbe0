"""Choosing where each cell runs. A list of runtimes is decided once; nothing else falls back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from matrixkit.backends.protocol import Machine
from matrixkit.backends.resources import NoHardwareError, Resources
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError, MatrixkitError, UnavailableError
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Settings

_STRICT = "with CI set or --require-hardware, only the first of a list counts"

Obstacle = TypeVar("Obstacle")


def choose_runtime(
    cells: Sequence[Cell],
    find_obstacle: Callable[[Settings], Obstacle | None],
    is_lack_of_hardware: Callable[[Obstacle], bool],
) -> tuple[int, list[Obstacle]]:
    """Choose from the list of runtimes that the cells share.

    Returns its index, and an obstacle for each runtime before the first that fits. If none fits,
    it is one on which the cells are only skipped, or else the first.
    """
    obstacles: list[Obstacle] = []
    for index in range(len(cells[0].variants)):
        found = []
        for cell in cells:
            obstacle = find_obstacle(cell.variants[index])
            # One cell that fits is enough: those that need more devices are skipped, not moved.
            if obstacle is None:
                return index, obstacles
            found.append(obstacle)
        obstacles.append(found[0])
    for index, each in enumerate(obstacles):
        if is_lack_of_hardware(each):
            return index, obstacles
    return 0, obstacles


@dataclass(frozen=True)
class Placement:
    """A cell on its runtime: what it must lease there, or why it will not start."""

    cell: Cell
    settings: Settings
    resources: Resources
    outcome: Outcome | None = None
    machine_name: str = ""


class RuntimeSelector(Struct, frozen=True):
    machine: Callable[[Settings], Machine]
    find_base: Callable[[Settings], object]
    note: Callable[[str], None]
    strict: bool

    def place(self, cells: Sequence[Cell]) -> dict[str, Placement]:
        alike: dict[Hashable, list[Cell]] = defaultdict(list)
        # Only cells that will start are worth looking for an engine or pulling an image.
        for cell in cells:
            if cell.never_starts:
                continue
            # So each machine has heard of all its cells' limits before it is first reached.
            places = tuple(
                (s.runtime, id(self.machine(s)), s.image_source, s.python, s.accelerator)
                for s in cell.variants
            )
            if cell.fallbacks:
                alike[places].append(cell)
        chosen: dict[str, int] = {}
        for group in alike.values():
            chosen |= dict.fromkeys((cell.id for cell in group), self._choose(group))
        return {cell.id: self._place(cell, cell.variants[chosen.get(cell.id, 0)]) for cell in cells}

    def _place(self, cell: Cell, settings: Settings) -> Placement:
        if settings.skip is not None:
            outcome = Outcome(status=Status.SKIPPED, reason=settings.skip)
        elif settings.refusal:
            raise cell.refusal_error(settings)
        elif cell.defect:
            fix = "write it, or give the cell a skip under overrides"
            outcome = Outcome(status=Status.FAILED, cause="script", reason=cell.defect, fix=fix)
        else:
            try:
                resources = self._resolve(settings)
                return Placement(cell, settings, resources, None, self.machine(settings).name)
            except MachineError as error:
                outcome = Outcome.of_error(error)
                if isinstance(error, NoHardwareError) and not self.strict:
                    outcome = replace(outcome, status=Status.SKIPPED)
        return Placement(cell, settings, Resources(), outcome)

    def _resolve(self, settings: Settings) -> Resources:
        machine = self.machine(settings)
        for step in settings.setup:
            if step.devices:
                machine.resolve(settings, step.devices)
        return machine.resolve(settings)

    def _choose(self, cells: Sequence[Cell]) -> int:
        names = [settings.runtime for settings in cells[0].variants]
        if self.strict:
            self.note(f"runtime {names[0]}: {_STRICT}")
            return 0
        chosen, obstacles = choose_runtime(
            cells, self._obstacle, lambda error: isinstance(error, NoHardwareError)
        )
        lines = [f"runtime {names[chosen]}" if len(obstacles) < len(names) else "no runtime fits"]
        lines += [f"  not {name}: {o.problem}" for name, o in zip(names, obstacles, strict=False)]
        self.note("\n".join(lines))
        return chosen

    def _obstacle(self, settings: Settings) -> MachineError | None:
        # The variable that it lacks may name its machine or its image. If it fits, it is refused.
        if settings.refusal and settings.backend_options:
            return None
        try:
            self._resolve(settings)
            if not settings.refusal:
                self.find_base(settings)
        except (NoHardwareError, UnavailableError) as error:
            return error
        except MatrixkitError:
            pass  # It exists, but is broken. Its cells will say so.
        return None

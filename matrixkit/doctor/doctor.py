"""Whether cells could run here. Nothing is changed, and only what they name is contacted."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from matrixkit.backends.checks.diagnostic import Diagnostic, State
from matrixkit.doctor.survey import Survey
from matrixkit.model.cell import Cell
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project

Level = Literal["ok", "note", "warning", "problem"]


@dataclass
class Finding:
    sign: Diagnostic
    level: Level = "ok"
    # Those that it hinders.
    cells: dict[str, None] = field(default_factory=dict)


class Doctor:
    def __init__(self, project: Project, *, strict: bool) -> None:
        self._project, self._strict = project, strict
        self._survey = Survey(project)
        self._findings: dict[Diagnostic, Finding] = {}
        self._seen: dict[int, list[Diagnostic]] = {}

    def examine(self, cells: Sequence[Cell]) -> list[Finding]:
        alike: dict[Hashable, list[Cell]] = defaultdict(list)
        for cell in cells:
            if not cell.never_starts:
                alike[_places(cell)] += [cell]
        runnable = sum(self._examine_alike(group) for group in alike.values())
        if cells and not runnable:
            fix = "provide what they need, or select others; a run would give no verdict"
            self._add([Diagnostic("cells", "none of them would run here", State.BROKEN, fix)])
        self._add(self._survey.upkeep())
        self._add(self._webhooks())
        areas = list(dict.fromkeys(sign.area for sign in self._findings))
        return sorted(self._findings.values(), key=lambda each: areas.index(each.sign.area))

    def _examine_alike(self, cells: list[Cell]) -> int:
        """Chooses among their runtimes as a run does. Returns how many are not just skipped."""
        variants = cells[0].variants
        obstacles: list[Diagnostic] = []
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
                self._record(Diagnostic("runtime", text, fix=obstacle.fix), "note", cells)
        runnable = 0
        for cell in cells:
            if (settings := cell.variants[chosen]).skip is None:
                signs = self._signs(settings)
                skipped = [s for s in signs if s.state is State.NO_HARDWARE and not self._strict]
                # A cell that is skipped needs nothing else.
                self._add(skipped or signs, [cell])
                runnable += not skipped
        return runnable

    def _add(self, signs: Iterable[Diagnostic], cells: Sequence[Cell] = ()) -> None:
        for sign in signs:
            # For want of hardware, a cell is only skipped.
            is_mild = sign.state is State.NO_HARDWARE and not self._strict
            if sign.state is State.OK:
                self._record(sign, "ok", ())
            else:
                is_mild = is_mild or sign.state is State.WARNING
                self._record(sign, "warning" if is_mild else "problem", cells)

    def _record(self, sign: Diagnostic, level: Level, cells: Sequence[Cell]) -> None:
        finding = self._findings.setdefault(sign, Finding(sign, level))
        finding.cells |= dict.fromkeys(cell.id for cell in cells)

    def _absence(self, settings: Settings) -> Diagnostic | None:
        return next((sign for sign in self._signs(settings) if sign.is_absence), None)

    def _signs(self, settings: Settings) -> list[Diagnostic]:
        if id(settings) not in self._seen:
            self._seen[id(settings)] = [*self._survey.signs(settings), *_secrets(settings)]
        return self._seen[id(settings)]

    def _webhooks(self) -> Iterator[Diagnostic]:
        for webhook in self._project.config.notify:
            for name in webhook.variables:
                fix = f"export {name} where 'matrixkit notify' runs"
                yield _variable("webhook", name, State.WARNING, fix)


def _places(cell: Cell) -> Hashable:
    return tuple(
        (s.runtime, s.image, s.build, s.ssh, s.slurm, s.tpu_vm, s.accelerator)
        for s in cell.variants
    )


def _secrets(settings: Settings) -> Iterator[Diagnostic]:
    for name in settings.all_secrets:
        yield _variable("secret", name, State.BROKEN, f"export {name} before the run")


def _variable(area: str, name: str, if_unset: State, fix: str) -> Diagnostic:
    if os.environ.get(name, "").strip():
        return Diagnostic(area, f"{name} is set")
    return Diagnostic(area, f"{name} is unset or empty", if_unset, fix)

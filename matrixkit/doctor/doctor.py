"""Whether cells could run here. Nothing is changed, and only what they name is contacted."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from matrixkit.agent.locks import DEFAULT_FOLDER
from matrixkit.backends.checks import probe
from matrixkit.backends.protocol import Diagnostic, State
from matrixkit.backends.registry import Backends, open_backends
from matrixkit.doctor.registry import check_registry
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project
from matrixkit.prepare.runtimes import choose_runtime

Level = Literal["ok", "note", "warning", "problem"]


@dataclass
class Finding:
    diagnostic: Diagnostic
    level: Level
    # The ids of the cells that it hinders, as an ordered set.
    cells: dict[str, None] = field(default_factory=dict)


def examine(project: Project, cells: Sequence[Cell], *, strict: bool) -> list[Finding]:
    """Check all that the cells need. With `strict`, missing hardware is a problem, as in CI."""
    with open_backends(project.context, note=lambda _: None) as backends:
        return _Doctor(project, backends, strict).examine(cells)


class _Doctor:
    def __init__(self, project: Project, backends: Backends, strict: bool) -> None:
        self._project = project
        self._backends = backends
        self._strict = strict
        self._findings: dict[Diagnostic, Finding] = {}
        # By the id() of the settings that they are about.
        self._checked: dict[int, list[Diagnostic]] = {}

    def examine(self, cells: Sequence[Cell]) -> list[Finding]:
        groups: dict[Hashable, list[Cell]] = defaultdict(list)
        for cell in cells:
            if not cell.never_starts:
                groups[_runtimes_key(cell)].append(cell)
        runnable = []
        for group in groups.values():
            chosen = self._choose_runtime(group)
            for cell in group:
                if self._examine_cell(cell, cell.variants[chosen]):
                    runnable.append(cell.variants[chosen])
        if cells and not runnable:
            fix = "provide what they need, or select others; a run would give no verdict"
            self._add([Diagnostic("cells", "none of them would run here", State.BROKEN, fix)])
        # This machine keeps the record, wherever the cells run.
        has_models = any(each.models for each in runnable)
        folders = probe.folders(str(self._project.state), DEFAULT_FOLDER, has_models)
        self._add(map(Diagnostic.from_probe, folders))
        for diagnostics in self._checked.values():
            self._add(each for each in diagnostics if each.general)
        if registry := self._project.config.registry:
            # Also for cells that would be skipped, as `prepare --push` builds for those.
            self._add([check_registry(registry, [*runnable, *(cell.settings for cell in cells)])])
        self._add(self._check_webhooks())
        areas = list(dict.fromkeys(diagnostic.area for diagnostic in self._findings))
        return sorted(self._findings.values(), key=lambda each: areas.index(each.diagnostic.area))

    def _choose_runtime(self, cells: list[Cell]) -> int:
        """Choose as a run does, and note each runtime that is passed over."""
        variants = cells[0].variants
        if self._strict or len(variants) == 1:
            return 0
        chosen, obstacles = choose_runtime(cells, self._obstacle, self._only_skips)
        for index, obstacle in enumerate(obstacles):
            if index != chosen:
                text = f"{variants[index].runtime} is passed over: {obstacle.text}"
                self._record(Diagnostic("runtime", text, fix=obstacle.fix), "note", cells)
        return chosen

    def _obstacle(self, settings: Settings) -> Diagnostic | None:
        for diagnostic in self._check(settings):
            if diagnostic.rules_out_runtime:
                return diagnostic
        return None

    def _examine_cell(self, cell: Cell, settings: Settings) -> bool:
        """Record what it needs. Returns False if it would be skipped."""
        if settings.skip is not None:
            return False
        diagnostics = [each for each in self._check(settings) if not each.general]
        reasons_to_skip = [each for each in diagnostics if self._only_skips(each)]
        # A cell that is skipped needs nothing else.
        self._add(reasons_to_skip or diagnostics, [cell])
        return not reasons_to_skip

    def _only_skips(self, diagnostic: Diagnostic) -> bool:
        return diagnostic.state is State.NO_HARDWARE and not self._strict

    def _add(self, diagnostics: Iterable[Diagnostic], cells: Sequence[Cell] = ()) -> None:
        for diagnostic in diagnostics:
            if diagnostic.state is State.OK:
                self._record(diagnostic, "ok", ())
            elif diagnostic.state is State.WARNING or self._only_skips(diagnostic):
                self._record(diagnostic, "warning", cells)
            else:
                self._record(diagnostic, "problem", cells)

    def _record(self, diagnostic: Diagnostic, level: Level, cells: Sequence[Cell]) -> None:
        finding = self._findings.setdefault(diagnostic, Finding(diagnostic, level))
        finding.cells |= dict.fromkeys(cell.id for cell in cells)

    def _check(self, settings: Settings) -> list[Diagnostic]:
        if settings.refusal:
            problem, fix = settings.refusal
            return [Diagnostic("variable", problem, State.BROKEN, fix)]
        if id(settings) not in self._checked:
            diagnostics = [*self._check_machine(settings), *_check_secrets(settings)]
            self._checked[id(settings)] = diagnostics
        return self._checked[id(settings)]

    def _check_machine(self, settings: Settings) -> Iterable[Diagnostic]:
        try:
            backend = self._backends[settings.backend]
        except UsageError:
            text = "other machines cannot be reached from Windows"
            return [Diagnostic("machine", text, State.BROKEN, "run matrixkit on Linux, or in WSL")]
        return backend.check(settings)

    def _check_webhooks(self) -> Iterator[Diagnostic]:
        for webhook in self._project.config.notify:
            for name in webhook.variables:
                fix = f"export {name} where 'matrixkit notify' runs"
                yield _check_variable("webhook", name, State.WARNING, fix)


def _runtimes_key(cell: Cell) -> Hashable:
    """Cells with equal keys get the same runtime from their lists."""
    return tuple(
        (s.runtime, s.image_source, s.backend_options, s.python, s.accelerator)
        for s in cell.variants
    )


def _check_secrets(settings: Settings) -> Iterator[Diagnostic]:
    for name in settings.all_secrets:
        yield _check_variable("secret", name, State.BROKEN, f"export {name} before the run")


def _check_variable(area: str, name: str, if_unset: State, fix: str) -> Diagnostic:
    if os.environ.get(name, "").strip():
        return Diagnostic(area, f"{name} is set")
    return Diagnostic(area, f"{name} is unset or empty", if_unset, fix)

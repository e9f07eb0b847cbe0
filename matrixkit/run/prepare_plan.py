"""What `prepare` builds for each cell, and on which machine."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from matrixkit.backends.resources import Resources
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest
from matrixkit.model.tpu_vm import shape_of
from matrixkit.prepare.patching import EarlierSources
from matrixkit.prepare.recipe import Layer, Recipe, Recipes
from matrixkit.prepare.runtimes import Placement
from matrixkit.prepare.shared_limits import recipes_by_cell
from matrixkit.prepare.sharing import has_image_snapshots, why_not_shared
from matrixkit.record.origin import in_ci
from matrixkit.run.context import MachineState, RunContext


@dataclass(frozen=True)
class Target:
    cell_id: str
    settings: Settings
    machine_state: MachineState
    # As much of the cell's as can be built there. None if nothing can.
    recipe: Recipe | None = None
    # What is left for the cell's run to do, and why.
    remark: str = ""
    error: UsageError | None = None


class PreparePlanner:
    def __init__(self, context: RunContext, *, fetches_models: bool) -> None:
        self._context = context
        self._pushes = context.options.pushes
        self._fetches_models = fetches_models
        # As for many cells, so that all of the source is in the snapshot, and none is a patch.
        earlier = EarlierSources(context.project.state / "sources", cells=sys.maxsize)
        self._recipes = Recipes(context.sources, context.host_environment, earlier)

    def targets(self, cells: Sequence[Cell]) -> list[Target]:
        """Leaves out the cells that a run would not start."""
        targets, placements = [], []
        for cell, settings in self._with_runtimes([c for c in cells if not c.never_starts]):
            if settings.skip is not None:
                continue
            if not self._fetches_models:
                settings = structs.replace(settings, models=(), offline=False)
            here = Target(cell.id, settings, self._context.machine_state(Settings()))
            if settings.refusal:
                targets.append(replace(here, error=cell.refusal_error(settings)))
            elif remark := self._why_not_built(settings):
                targets.append(replace(here, remark=remark))
            else:
                resources = Resources(count=self._device_count(settings) or 1)
                machine_name = self._machine_state(settings).machine.name
                placements.append(Placement(cell, settings, resources, None, machine_name))
        recipes = recipes_by_cell(self._recipes, placements)
        return [*(self._target(each, recipes[each.cell.id]) for each in placements), *targets]

    def _with_runtimes(self, cells: Sequence[Cell]) -> list[tuple[Cell, Settings]]:
        """Snapshots for other machines are for the first of a list, as CI takes that one."""
        choosing = [] if self._pushes or in_ci() else [cell for cell in cells if cell.fallbacks]
        placed = self._context.place(choosing, strict=False)
        return [(cell, placed.get(cell.id, cell).settings) for cell in cells]

    def _why_not_built(self, settings: Settings) -> str | None:
        if self._pushes and not has_image_snapshots(settings):
            where = "under Slurm" if settings.slurm else "without a container"
            return f"a snapshot {where} is no image, so it cannot be pushed"
        if settings.tpu_vm and not self._pushes:
            return "no TPU VM is rented for this; with --push, its image snapshot is built here"
        return None

    def _machine_state(self, settings: Settings) -> MachineState:
        # A pod's snapshot is built here anyway, and this machine may have no way to the cluster.
        is_here = self._pushes or settings.kubernetes
        return self._context.machine_state(Settings() if is_here else settings)

    def _device_count(self, settings: Settings) -> int | None:
        """Say what MATRIXKIT_DEVICES will be. None if only the cell's own machine can tell."""
        if settings.devices != "all":
            return settings.devices
        pool = settings.pool
        if pool == "none":
            return 1
        if declared := self._context.project.pools.get(pool):
            return len(declared.ids)
        if settings.tpu_vm and (shape := shape_of(settings.tpu_vm.type)):
            return shape.chips
        resources = self._resources(settings)
        return resources.count if resources else None

    def _resources(self, settings: Settings, layer: Layer | None = None) -> Resources | None:
        """Ask the machine that builds, if it is also the one that will run the cell."""
        if self._pushes or settings.kubernetes:
            return None
        count = layer.step.devices if layer and layer.step else None
        try:
            return self._machine_state(settings).machine.resolve(settings, count)
        except MachineError:
            return None

    def _target(self, placement: Placement, recipe: Recipe) -> Target:
        cell, settings = placement.cell, placement.settings
        layers, remark = self._buildable(placement, recipe)
        if remark:
            recipe = replace(recipe, key=digest(recipe.key, len(layers)), layers=layers)
        target = Target(cell.id, settings, self._machine_state(settings), recipe, remark)
        needed = [name for layer in layers if layer.step for name in layer.step.secrets]
        try:
            only_those = Settings(secrets=tuple(needed))
            self._context.host_environment.require_secrets(cell.id, only_those)
        except UsageError as error:
            return replace(target, recipe=None, error=error)
        return target

    def _buildable(self, placement: Placement, recipe: Recipe) -> tuple[tuple[Layer, ...], str]:
        """Give the leading layers that can be built now, and say why there are no more."""
        settings = placement.settings
        with_more = recipe
        if self._device_count(settings) is None:
            with_more = self._recipes.of(placement.cell, settings, placement.resources.count + 1)
        for number, layer in enumerate(recipe.layers):
            why = None
            if layer.key != with_more.layers[number].key:
                why = "names MATRIXKIT_DEVICES, which devices: all leaves open"
            elif self._pushes:
                why = why_not_shared(layer, settings)
            elif layer.step and layer.step.devices and not self._resources(settings, layer):
                why = "takes devices that are not here"
            if why:
                remark = f"the step {layer.title!r} {why}, so a run builds from there on"
                return recipe.layers[:number], remark
        return recipe.layers, ""

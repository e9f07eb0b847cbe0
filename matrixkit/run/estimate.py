"""What a run would cost, from the cells' history and the devices that are here."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from matrixkit.backends.registry import Backends, open_backends
from matrixkit.model.cell import Cell
from matrixkit.model.result import Outcome, Status
from matrixkit.plan import shards
from matrixkit.plan.needs import with_needs
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.prepare.runtimes import Placement, RuntimeSelector
from matrixkit.record.history import History
from matrixkit.record.origin import in_ci
from matrixkit.record.store import RunStore
from matrixkit.run.forecast import Forecast
from matrixkit.run.packing import in_order
from matrixkit.run.simulation import Capacity, wall_seconds


@dataclass(frozen=True)
class Estimate:
    # Those that have no history, and no `skip`. The times leave them out.
    unknown: Sequence[str]
    # Those that would not start here, and so cost nothing.
    not_starting: Sequence[Placement]
    device_seconds: float
    wall_seconds: float


def estimate(
    project: ProjectContext,
    selection: Selection,
    shard_count: int | None,
    jobs: int | None,
    note: Callable[[str], None],
) -> Estimate:
    forecast = Forecast(project.root, History(RunStore(project.state)), selection.criteria)
    with open_backends(project, note) as backends:
        placements = _place(selection.cells, backends, forecast)
        starting = [each for each in placements if each.outcome is None]
        seconds = {each.cell.id: forecast.seconds(each) or 0.0 for each in starting}
        capacity = Capacity.of(backends, jobs or project.max_parallel)
        ends = []
        for shard in _shards(selection, starting, shard_count):
            order = in_order(shard, seconds, capacity, forecast.likely_failures(shard))
            ends.append(wall_seconds([placement for placement, _ in order], seconds, capacity))
    return Estimate(
        unknown=[
            each.cell.id
            for each in placements
            if not each.cell.never_starts and not forecast.seconds(each)
        ],
        not_starting=[each for each in placements if each.outcome],
        device_seconds=sum((_devices(each) * seconds[each.cell.id] for each in starting), 0.0),
        wall_seconds=max(ends, default=0.0),
    )


def _place(cells: Sequence[Cell], backends: Backends, forecast: Forecast) -> list[Placement]:
    """Pull no image. A list of runtimes starts at the one that the cell last ran on."""
    strict = in_ci()
    selector = RuntimeSelector(backends.machine, lambda _: None, lambda _: None, strict)
    if not strict:
        cells = [_from_last_runtime(cell, forecast.history) for cell in cells]
    placements = selector.place(cells)
    for cell in with_needs(cells, {cell.id: cell for cell in cells}.get):
        needs = (placements[each] for each in cell.needs if each in placements)
        absent = next((each.cell.id for each in needs if each.outcome), None)
        if absent and not placements[cell.id].outcome:
            reason = f"it needs {absent}, which would not start"
            outcome = Outcome(status=Status.SKIPPED, cause="needs", reason=reason)
            placements[cell.id] = dataclasses.replace(placements[cell.id], outcome=outcome)
    return list(placements.values())


def _from_last_runtime(cell: Cell, history: History) -> Cell:
    latest = history.latest(cell.id)
    names = [each.runtime_name for each in cell.variants]
    if latest is None or latest.runtime not in names:
        return cell
    first, *later = cell.variants[names.index(latest.runtime) :]
    return replace(cell, settings=first, fallbacks=tuple(later))


def _shards(
    selection: Selection, starting: Sequence[Placement], count: int | None
) -> list[Sequence[Placement]]:
    """Split the cells as `ci plan` does: each runner's by themselves."""
    if count is None:
        return [starting]
    numbers: dict[str, int] = {}
    for cells in shards.by_runner(selection.cells).values():
        numbers |= shards.split(cells, count, selection.criteria.timings)
    found: dict[tuple[str, int], list[Placement]] = defaultdict(list)
    for placement in starting:
        found[placement.cell.runner, numbers[placement.cell.id]].append(placement)
    return list(found.values())


def _devices(placement: Placement) -> int:
    resources, settings = placement.resources, placement.settings
    if not settings.has_accelerator:
        return 0
    if settings.tpu_vm:
        # The first worker's lease stands for all of a slice.
        return resources.leased_count * settings.workers
    # A cluster's devices are not leased from here.
    return resources.leased_count or resources.count * settings.workers

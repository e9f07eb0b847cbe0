"""Getting each recipe a slot that has its snapshot, while cells of other recipes run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from matrixkit.executors.protocol import Executor, Slot, Snapshot
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MatrixkitError
from matrixkit.prepare.bases import Bases
from matrixkit.prepare.builder import BuildContext, Builder
from matrixkit.prepare.models import Fetched, Models
from matrixkit.prepare.prepared_slot import PreparedSlot
from matrixkit.prepare.recipe import Recipe
from matrixkit.run.progress import cells_of_task
from matrixkit.run.workers import Workers
from matrixkit.source.frozen import Files

# Beyond its steps, another host slot costs a virtual environment, a copy and disk space.
_SLOT_SECONDS = 5.0
# When a scan is repeated, and when it is no longer acted on.
_SCAN_EVERY, _SCAN_LASTS = 0.25, 1.0


@dataclass(frozen=True)
class _Scan:
    """What the slots have of a recipe. A worker asks, as they may be on another machine."""

    builds_ended: int
    slots: list[Slot]
    existing: dict[Slot, list[Snapshot]] = field(default_factory=dict)
    # Whether any process is making a layer that the recipe needs.
    under_way: bool = False
    ended: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Preparation:
    """One recipe on one machine, and how far it has got."""

    recipe: Recipe
    # The cells that wait for it, each with the seconds that it is expected to take.
    waiting: dict[str, float] = field(default_factory=dict)
    executor: Executor | None = None
    base: Snapshot | None = None
    fetched: Fetched | None = None
    # Facts about the machine.
    host: dict[str, str] = field(default_factory=dict)
    slots: list[PreparedSlot] = field(default_factory=list)
    working: bool = False
    # One more slot could not be built, so its cells make do with those that it has.
    is_full: bool = False
    # Since when a slot has been all that one of its cells lacks.
    short_since: float | None = None
    scan: _Scan | None = None
    scanning: bool = False

    def reserve_slot(self) -> PreparedSlot | None:
        """Reserve a free slot, which the caller then releases."""
        for prepared in self.slots:
            if prepared.executor.reserve(prepared.slot):
                self.short_since = None
                return prepared
        return None

    def has_free_slot(self) -> bool:
        prepared = self.reserve_slot()
        if prepared is None:
            return False
        prepared.executor.release(prepared.slot)
        return True


@dataclass
class SnapshotBuilds:
    """Decides what to build next on one machine, and in which slot."""

    bases: Bases
    models: Models
    context: BuildContext
    source: Files
    workers: Workers
    # Whether a slot is all that one of its cells lacks.
    lacks_only_a_slot: Callable[[Preparation], bool]
    on_prepared: Callable[[Preparation], None]
    on_failed: Callable[[Preparation, BaseException], None]
    _preparations: dict[str, Preparation] = field(default_factory=dict)
    _builds_ended: int = 0

    def preparation(self, recipe: Recipe) -> Preparation:
        return self._preparations.setdefault(recipe.key, Preparation(recipe))

    def advance(self) -> None:
        """Start the next piece of work for each recipe, in the order in which they were named."""
        working = [each for each in self._preparations.values() if each.working]
        most_at_once = max(2, min(4, self.context.machine.max_jobs))
        for each in self._preparations.values():
            if len(working) >= most_at_once:
                return
            if each.working or each.is_full or not each.waiting or each.has_free_slot():
                continue
            if each.base is None:
                self.workers.start(partial(self._find_base, each), partial(self._base_found, each))
            elif slot := self._reserve_for_build(each, working):
                self.workers.start(partial(self._build, each, slot), partial(self._built, each))
            else:
                continue
            each.working = True
            working.append(each)

    def _find_base(self, each: Preparation) -> Snapshot:
        cells_of_task.set(partial(self._cells_that_need, each))
        settings = each.recipe.settings
        # First, so that a gated model is found before a long set-up and not after it.
        each.fetched = self.models.fetch(settings, self.context.machine)
        base = self.bases.base(settings, self.source)
        # After the base, since a TPU VM starts with that.
        self.models.deliver(settings, self.context.machine)
        each.host = self.context.machine.facts(settings)
        return base

    def _cells_that_need(self, each: Preparation, title: str) -> tuple[str, ...]:
        """Name the cells of this recipe, and of those that are the same up to that task."""

        def start_of(recipe: Recipe) -> tuple[object, ...]:
            keys = [layer.key for layer in recipe.layers[:depth]]
            return (recipe.settings.image_source, *keys)

        layers = enumerate(each.recipe.layers, 1)
        depth = next((n for n, layer in layers if layer.step and title.endswith(layer.title)), 0)
        # Copies, as the scheduler's thread changes these.
        others = list(self._preparations.values())
        alike = [other for other in others if start_of(other.recipe) == start_of(each.recipe)]
        return tuple(cell_id for other in alike for cell_id in list(other.waiting))

    def _base_found(self, each: Preparation, future: Future[Snapshot]) -> None:
        each.working = False
        if error := future.exception():
            self.on_failed(each, error)
            return
        each.executor = self.bases.executor(each.recipe.settings)
        each.base = future.result()

    def _builder(self, each: Preparation, slot: Slot) -> Builder:
        assert each.executor
        assert each.base
        return Builder(self.context, each.recipe, each.executor, slot, each.base)

    def _build(self, each: Preparation, slot: Slot) -> PreparedSlot:
        assert each.executor
        cells_of_task.set(partial(self._cells_that_need, each))
        try:
            prepared = self._builder(each, slot).build()
        finally:
            each.executor.release(slot)
        if not each.slots:
            settings = each.recipe.settings
            if self.context.machine.pulls_snapshots:
                limit = settings.setup_timeout
                each.executor.push(prepared.snapshot, self.context.tasks.start, limit)
            assert each.fetched
            # After set-up, so that the view shows what its steps downloaded.
            each.fetched = self.models.with_view(each.fetched, settings, self.context.machine)
        return prepared

    def _built(self, each: Preparation, future: Future[PreparedSlot]) -> None:
        each.working = False
        self._builds_ended += 1
        error = future.exception()
        if error is None:
            prepared = future.result()
            if each.base and prepared.snapshot.built_on:
                # Or a base imported after set-up ran elsewhere would seem to have its packages.
                each.base = replace(each.base, created=prepared.snapshot.created)
            each.slots.append(prepared)
            self.on_prepared(each)
        elif each.slots and isinstance(error, MatrixkitError):
            each.is_full = True
            self.context.tasks.note(
                "set-up failed in an extra host slot, so cells ran one at a time"
            )
        else:
            self.on_failed(each, error)

    def _reserve_for_build(self, each: Preparation, working: list[Preparation]) -> Slot | None:
        assert each.executor
        for slot in self._slots_worth_building_in(each, working):
            if each.executor.reserve(slot):
                return slot
        return None

    def _slots_worth_building_in(self, each: Preparation, working: list[Preparation]) -> list[Slot]:
        """List them, those with most of the recipe first."""
        if each.scan and not each.scan.slots[0].exclusive:
            return each.scan.slots
        # What a similar recipe is building now may be just what this one needs.
        pool = (each.executor, each.recipe.pool_key)
        if each.scan and any((other.executor, other.recipe.pool_key) == pool for other in working):
            return []
        scan = self._recent_scan(each)
        if scan is None or scan.under_way:
            return []
        taken = {prepared.slot for prepared in each.slots}
        slots = [slot for slot in scan.slots if slot not in taken]
        slots.sort(key=lambda slot: len(scan.existing[slot]), reverse=True)
        longest = max(scan.existing.values(), key=len)
        if self._waiting_costs_more(each, sum(snapshot.seconds for snapshot in longest)):
            return slots
        return [slot for slot in slots if len(scan.existing[slot]) == len(longest)]

    def _recent_scan(self, each: Preparation) -> _Scan | None:
        """Get a scan that knows of all that this run has built. None until there is one."""
        age = math.inf
        if each.scan and each.scan.builds_ended == self._builds_ended:
            age = time.monotonic() - each.scan.ended
        if age > _SCAN_EVERY and not each.scanning:
            each.scanning = True
            work = partial(self._scan, each, self._builds_ended)
            self.workers.start(work, partial(self._scanned, each))
        return each.scan if age < _SCAN_LASTS else None

    def _scan(self, each: Preparation, builds_ended: int) -> _Scan:
        assert each.executor
        existing = {}
        under_way = False
        with file_errors():
            slots = each.executor.slots(each.recipe.pool_key)
            if not slots[0].exclusive:
                return _Scan(builds_ended, slots)
            for slot in slots:
                builder = self._builder(each, slot)
                existing[slot] = builder.existing()
                under_way = under_way or builder.is_under_way(existing[slot])
        return _Scan(builds_ended, slots, existing, under_way)

    def _scanned(self, each: Preparation, future: Future[_Scan]) -> None:
        each.scanning = False
        if error := future.exception():
            self.on_failed(each, error)
        else:
            each.scan = future.result()

    def _waiting_costs_more(self, each: Preparation, build_seconds: float) -> bool:
        if not self.lacks_only_a_slot(each):
            each.short_since = None
            return False
        now = time.monotonic()
        each.short_since = each.short_since or now
        # A cell that has kept its slot for this long is likely to be typical.
        expected = max(sum(each.waiting.values()), len(each.waiting) * (now - each.short_since))
        return expected / max(1, len(each.slots)) > build_seconds + _SLOT_SECONDS

"""Getting each recipe a site that has its snapshot, while cells of other recipes run."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from matrixkit.executors.protocol import Executor, Site, Snapshot
from matrixkit.model.errors import MatrixkitError
from matrixkit.prepare.bases import Bases
from matrixkit.prepare.builder import Builder
from matrixkit.prepare.models import Fetched, Models
from matrixkit.prepare.recipe import Recipe
from matrixkit.run.workers import Workers
from matrixkit.source.frozen import Files

# Beyond its steps, another host slot costs a virtual environment, a copy and disk space.
_SLOT_SECONDS = 5.0


@dataclass(frozen=True)
class Seat:
    site: Site
    snapshot: Snapshot


@dataclass(eq=False)
class Preparation:
    recipe: Recipe
    # The cells that wait for it, each with the seconds that it is expected to take.
    waiting: dict[str, float] = field(default_factory=dict)
    executor: Executor | None = None
    base: Snapshot | None = None
    fetched: Fetched | None = None
    seats: list[Seat] = field(default_factory=list)
    working: bool = False
    # One more seat could not be built, so its cells make do with those that it has.
    is_full: bool = False
    seatless_since: float | None = None

    def take_seat(self) -> Seat | None:
        """The caller releases its site."""
        seat = next((seat for seat in self.seats if seat.site.try_hold()), None)
        self.seatless_since = None if seat else self.seatless_since
        return seat

    def has_seat(self) -> bool:
        if seat := self.take_seat():
            seat.site.release()
        return seat is not None


@dataclass
class Supply:
    bases: Bases
    models: Models
    builder: Builder
    source: Files
    workers: Workers
    most_at_once: int
    # Whether a seat is all that one of its cells lacks.
    could_start: Callable[[Preparation], bool]
    failed: Callable[[Preparation, BaseException], None]
    _preparations: dict[str, Preparation] = field(default_factory=dict)

    def preparation(self, recipe: Recipe) -> Preparation:
        return self._preparations.setdefault(recipe.key, Preparation(recipe))

    def advance(self) -> None:
        """Start the next piece of work for each recipe, in the order in which they were named."""
        working = [each for each in self._preparations.values() if each.working]
        for each in self._preparations.values():
            if len(working) >= self.most_at_once:
                return
            if each.working or each.is_full or not each.waiting or each.has_seat():
                continue
            if each.base is None:
                self._start(each, partial(self._find_base, each))
            elif site := self._site_for(each, working):
                self._start(each, partial(self._build, each, site))
            if each.working:
                working.append(each)

    def _start(self, each: Preparation, work: Callable[[], Snapshot | Seat]) -> None:
        def finished(future: Future[Snapshot | Seat]) -> None:
            each.working = False
            if (error := future.exception()) and each.seats and isinstance(error, MatrixkitError):
                each.is_full = True
                self.builder.tasks.note("set-up failed in an extra host slot, so cells took turns")
            elif error:
                self.failed(each, error)
            elif isinstance(found := future.result(), Seat):
                each.seats.append(found)
            else:
                each.executor, each.base = self.bases.executor(each.recipe.settings), found

        each.working = True
        self.workers.start(work, finished)

    def _find_base(self, each: Preparation) -> Snapshot:
        # First, so that a gated model is found before a long set-up and not after it.
        each.fetched = self.models.fetch(each.recipe.settings)
        return self.bases.base(each.recipe.settings, self.source)

    def _build(self, each: Preparation, site: Site) -> Seat:
        assert each.base
        try:
            return Seat(site, self.builder.build(each.recipe, site, each.base))
        finally:
            site.release()

    def _site_for(self, each: Preparation, working: list[Preparation]) -> Site | None:
        """A site to build at, already held."""
        assert each.executor
        assert each.base
        recipe = each.recipe
        seated = {seat.site.name for seat in each.seats}
        sites = [site for site in each.executor.sites(recipe.family) if site.name not in seated]
        if sites[0].shared:
            return sites[0]
        # What a relative is building now may be just what this one needs.
        if any(o.executor is each.executor and o.recipe.family == recipe.family for o in working):
            return None
        built = {site.name: self.builder.built(recipe, site, each.base) for site in sites}
        if any(self.builder.is_building(recipe, s, [each.base, *built[s.name]]) for s in sites):
            return None
        sites.sort(key=lambda site: len(built[site.name]), reverse=True)
        best = built[sites[0].name]
        if each.seats:
            best = self.builder.built(recipe, each.seats[0].site, each.base)
        if not self._waiting_costs_more(each, sum(snapshot.seconds for snapshot in best)):
            sites = [site for site in sites if len(built[site.name]) == len(best)]
        return next((site for site in sites if site.try_hold()), None)

    def _waiting_costs_more(self, each: Preparation, build_seconds: float) -> bool:
        if not self.could_start(each):
            each.seatless_since = None
            return False
        now = time.monotonic()
        each.seatless_since = each.seatless_since or now
        # A cell that has kept its slot for this long is likely to be typical.
        expected = max(sum(each.waiting.values()), len(each.waiting) * (now - each.seatless_since))
        return expected / max(1, len(each.seats)) > build_seconds + _SLOT_SECONDS

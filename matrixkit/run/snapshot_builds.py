"""Getting each recipe a site that has its snapshot, while cells of other recipes run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from matrixkit.executors.protocol import Executor, Site, Snapshot
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MatrixkitError
from matrixkit.prepare.bases import Bases
from matrixkit.prepare.builder import Builder, Seat
from matrixkit.prepare.models import Fetched, Models
from matrixkit.prepare.recipe import Recipe
from matrixkit.run.workers import Workers
from matrixkit.source.frozen import Files

# Beyond its steps, another host slot costs a virtual environment, a copy and disk space.
_SLOT_SECONDS = 5.0
# When a survey is repeated, and when it is no longer acted on.
_SURVEY_EVERY, _SURVEY_LASTS = 0.25, 1.0


@dataclass(frozen=True)
class _Survey:
    """What the sites have of a recipe. A worker asks, as they may be on another machine."""

    builds_ended: int
    sites: list[Site]
    built: dict[str, list[Snapshot]] = field(default_factory=dict)
    # Whether any process is making a layer that the recipe needs.
    under_way: bool = False
    ended: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Preparation:
    recipe: Recipe
    # The cells that wait for it, each with the seconds that it is expected to take.
    waiting: dict[str, float] = field(default_factory=dict)
    executor: Executor | None = None
    base: Snapshot | None = None
    fetched: Fetched | None = None
    # Facts about the machine.
    host: dict[str, str] = field(default_factory=dict)
    seats: list[Seat] = field(default_factory=list)
    working: bool = False
    # One more seat could not be built, so its cells make do with those that it has.
    is_full: bool = False
    seatless_since: float | None = None
    survey: _Survey | None = None
    surveying: bool = False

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
class SnapshotBuilds:
    bases: Bases
    models: Models
    builder: Builder
    source: Files
    workers: Workers
    # Whether a seat is all that one of its cells lacks.
    could_start: Callable[[Preparation], bool]
    failed: Callable[[Preparation, BaseException], None]
    _preparations: dict[str, Preparation] = field(default_factory=dict)
    _builds_ended: int = 0

    def preparation(self, recipe: Recipe) -> Preparation:
        return self._preparations.setdefault(recipe.key, Preparation(recipe))

    def advance(self) -> None:
        """Start the next piece of work for each recipe, in the order in which they were named."""
        working = [each for each in self._preparations.values() if each.working]
        most_at_once = max(2, min(4, self.builder.machine.cpus))
        for each in self._preparations.values():
            if len(working) >= most_at_once:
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
            self._builds_ended += each.base is not None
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
        base = self.bases.base(each.recipe.settings, self.source)
        each.host = self.builder.machine.hardware.facts(each.recipe.settings)
        return base

    def _build(self, each: Preparation, site: Site) -> Seat:
        assert each.base
        try:
            return self.builder.build(each.recipe, site, each.base)
        finally:
            site.release()

    def _site_for(self, each: Preparation, working: list[Preparation]) -> Site | None:
        """A site to build at, already held."""
        if each.survey and each.survey.sites[0].shared:
            return each.survey.sites[0]
        # What a relative is building now may be just what this one needs.
        pool_key = each.recipe.pool_key
        busy = any(o.executor is each.executor and o.recipe.pool_key == pool_key for o in working)
        if (busy and each.survey) or (survey := self._recent_survey(each)) is None:
            return None
        if survey.under_way:
            return None
        built = survey.built
        seated = {seat.site.name for seat in each.seats}
        sites = [site for site in survey.sites if site.name not in seated]
        sites.sort(key=lambda site: len(built[site.name]), reverse=True)
        best = max(built.values(), key=len)
        if not self._waiting_costs_more(each, sum(snapshot.seconds for snapshot in best)):
            sites = [site for site in sites if len(built[site.name]) == len(best)]
        return next((site for site in sites if site.try_hold()), None)

    def _recent_survey(self, each: Preparation) -> _Survey | None:
        """None until there is one that knows of all that this run has built."""

        def finished(future: Future[_Survey]) -> None:
            each.surveying = False
            if error := future.exception():
                self.failed(each, error)
            else:
                each.survey = future.result()

        age = math.inf
        if each.survey and each.survey.builds_ended == self._builds_ended:
            age = time.monotonic() - each.survey.ended
        if age > _SURVEY_EVERY and not each.surveying:
            each.surveying = True
            self.workers.start(partial(self._survey, each, self._builds_ended), finished)
        return each.survey if age < _SURVEY_LASTS else None

    def _survey(self, each: Preparation, builds_ended: int) -> _Survey:
        assert each.executor
        assert each.base
        recipe, builder = each.recipe, self.builder
        with file_errors():
            sites = list(each.executor.sites(recipe.pool_key))
            if sites[0].shared:
                return _Survey(builds_ended, sites)
            built = {site.name: builder.built(recipe, site, each.base) for site in sites}
            under_way = any(
                builder.is_building(recipe, s, [each.base, *built[s.name]]) for s in sites
            )
        return _Survey(builds_ended, sites, built, under_way)

    def _waiting_costs_more(self, each: Preparation, build_seconds: float) -> bool:
        if not self.could_start(each):
            each.seatless_since = None
            return False
        now = time.monotonic()
        each.seatless_since = each.seatless_since or now
        # A cell that has kept its slot for this long is likely to be typical.
        expected = max(sum(each.waiting.values()), len(each.waiting) * (now - each.seatless_since))
        return expected / max(1, len(each.seats)) > build_seconds + _SLOT_SECONDS

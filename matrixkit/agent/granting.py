"""Who gets which devices next. A pure function that every process on a machine agrees on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """All or nothing: `count` of `choices`, and every one of `required`."""

    name: str
    choices: tuple[str, ...] = ()
    count: int = 0
    # If given, only these sets of `choices` can be used together.
    groups: tuple[tuple[str, ...], ...] = ()
    required: tuple[str, ...] = ()
    # How long it is expected to hold them, if that is known.
    seconds: float | None = None
    # A request with a ticket keeps later ones from delaying it.
    ticket: int | None = None


@dataclass(frozen=True)
class Lease:
    name: str
    resources: tuple[str, ...]
    expected_end: float | None = None
    port: int | None = None


def grants(
    requests: Iterable[Request], held: Iterable[Lease], now: float
) -> Iterator[tuple[Request, tuple[str, ...]]]:
    """Yield the requests that may start now, with what each gets.

    Tickets go first, in order. One that must wait is promised the resources that come free
    soonest, and a later request may borrow those only if it is expected to end in time. A promised
    time never moves later, and nothing is lent once it has passed, so wrong estimates cannot
    starve anyone.
    """
    timeline = _Timeline(held, now)
    for request in sorted(requests, key=lambda r: math.inf if r.ticket is None else r.ticket):
        if (taken := timeline.take(request)) is not None:
            yield request, taken
        elif request.ticket is not None:
            timeline.promise(request)


class _Timeline:
    def __init__(self, held: Iterable[Lease], now: float) -> None:
        self._now = now
        # The earliest that each resource can be free, and those for which it may well be later.
        self._free_at: dict[str, float] = {}
        self._unsure: set[str] = set()
        # For each resource that is leased or promised, all that come free together with it.
        self._bundle: dict[str, tuple[str, ...]] = {}
        self._promised: dict[str, float] = {}
        for lease in held:
            left = (lease.expected_end or now) - now
            self._occupy(lease.resources, now, left if left > 0 else None)
        self._busy = set(self._bundle)

    def take(self, request: Request) -> tuple[str, ...] | None:
        end = math.inf if request.seconds is None else self._now + max(request.seconds, 1e-3)

        def usable(name: str) -> bool:
            return name not in self._busy and end <= self._promised.get(name, math.inf)

        if not all(map(usable, request.required)):
            return None
        # Promised devices first: the others also suit requests that take longer.
        chosen = _choose(request, usable, lambda name: self._promised.get(name, math.inf))
        if chosen is None:
            return None
        taken = (*chosen, *request.required)
        self._busy.update(taken)
        self._occupy(taken, self._now, request.seconds)
        return taken

    def promise(self, request: Request) -> None:
        def soonest(name: str) -> tuple[float, bool]:
            return self._time(name), name in self._bundle

        chosen = _choose(request, lambda _: True, soonest)
        if chosen is None:
            return
        needed = (*chosen, *request.required)
        start = max(map(self._time, needed), default=self._now)
        if self._unsure.isdisjoint(needed):
            # Of those that are back by then, take the latest and leave the idle ones to others.
            def in_time(name: str) -> bool:
                return self._time(name) <= start and name not in self._unsure

            latest = _choose(request, in_time, lambda name: -self._time(name))
            needed = (*(latest or chosen), *request.required)
        else:
            if not request.groups:
                needed = (*self._without_spares(request), *request.required)
            self._unsure.update(needed)
        for name in needed:
            self._promised.setdefault(name, start)
        self._occupy(needed, start, request.seconds)

    def _without_spares(self, request: Request) -> list[str]:
        """Pick choices to promise, less the idle ones that it can do without, whoever ends first.

        One that needs 3 of 4 while another holds 3 has no use for the fourth.
        """
        idle = [name for name in request.choices if name not in self._bundle]
        taken = sorted((name for name in request.choices if name in self._bundle), key=self._time)
        sizes = Counter(self._bundle[name] for name in taken)
        awaited = {self._bundle[name] for name in request.required if name in self._bundle}
        # Every number of devices that can be back once it has all that it requires.
        totals = {sum(sizes.pop(bundle, 0) for bundle in awaited)}
        for size in sizes.values():
            totals |= {total + size for total in totals}
        back = min(total for total in totals if total + len(idle) >= request.count)
        return [*idle[: max(0, request.count - back)], *taken][: request.count]

    def _time(self, name: str) -> float:
        return self._free_at.get(name, self._now)

    def _occupy(self, names: tuple[str, ...], start: float, seconds: float | None) -> None:
        for name in names:
            self._bundle[name] = names
            self._free_at[name] = max(self._time(name), start + (seconds or 0))
            if seconds is None:
                self._unsure.add(name)


def _choose(
    request: Request,
    usable: Callable[[str], bool],
    cost: Callable[[str], float | tuple[float, bool]],
) -> tuple[str, ...] | None:
    if request.groups:
        whole = [group for group in request.groups if all(map(usable, group))]
        return min(whole, key=lambda group: sorted(map(cost, group), reverse=True), default=None)
    best = sorted(filter(usable, request.choices), key=cost)[: request.count]
    if len(best) < request.count:
        return None
    return tuple(name for name in request.choices if name in best)

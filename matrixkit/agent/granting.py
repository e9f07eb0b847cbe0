"""Who gets which devices next. A pure function that every process on a machine agrees on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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


def grants(
    requests: Iterable[Request], held: Mapping[str, float | None], now: float
) -> Iterator[tuple[Request, tuple[str, ...]]]:
    """The requests that may start now, with what each gets.

    `held` maps each leased resource to the time at which it is expected back. Tickets go first,
    in order. One that must wait is promised the resources that come free soonest, and a later
    request may borrow those only if it is expected to end in time. A promised time never moves
    later, and nothing is lent once it has passed, so wrong estimates cannot starve anyone.
    """
    timeline = _Timeline(held, now)
    for request in sorted(requests, key=lambda r: math.inf if r.ticket is None else r.ticket):
        if (taken := timeline.take(request)) is not None:
            yield request, taken
        elif request.ticket is not None:
            timeline.promise(request)


class _Timeline:
    def __init__(self, held: Mapping[str, float | None], now: float) -> None:
        self._now = now
        self._busy = set(held)
        # The earliest that each resource can be free, and those for which it may well be later.
        self._free_at = {name: max(now, end or now) for name, end in held.items()}
        self._unsure = {name for name, end in held.items() if end is None or end <= now}
        self._promised: dict[str, float] = {}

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
            return self._time(name), name in self._busy or name in self._promised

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
            self._unsure.update(needed)
        for name in needed:
            self._promised.setdefault(name, start)
        self._occupy(needed, start, request.seconds)

    def _time(self, name: str) -> float:
        return self._free_at.get(name, self._now)

    def _occupy(self, names: Iterable[str], start: float, seconds: float | None) -> None:
        for name in names:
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

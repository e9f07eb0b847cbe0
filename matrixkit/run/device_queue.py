"""The jobs of one run that wait for devices, and the order in which they ask for them."""

from __future__ import annotations

import bisect
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from matrixkit.agent.granting import Request
from matrixkit.backends.foreign_processes import ForeignProcesses, who_is_in_the_way
from matrixkit.backends.protocol import Leases
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.model.errors import MachineError
from matrixkit.model.events import CellWaiting, Emit
from matrixkit.model.text import duration

# Of cells that are alike, only the first few and the last, which is short, are offered.
_OFFERED = 4
# Every process weighs every ticket at each turn.
_MOST_TICKETS = 16
# A job in a container needs the engine too, so it gives up on a withheld device sooner.
_ENGINE_SECONDS = 30.0


@dataclass(eq=False)
class Claim:
    name: str
    resources: Resources
    # Claims with the same line can start at the same moments.
    line: Hashable
    can_start: Callable[[], bool]
    start: Callable[[Allocation], None]
    give_up: Callable[[MachineError], None]
    # The heaviest go first.
    weight: float
    seconds: float | None = None
    busy_timeout: float | None = None
    in_container: bool = False
    arrival: int = 0


def _rank(claim: Claim) -> tuple[float, int]:
    return -claim.weight, claim.arrival


class DeviceQueue:
    def __init__(self, ledger: Leases, strangers: ForeignProcesses, emit: Emit) -> None:
        self._ledger = ledger
        self._strangers = strangers
        self._emit = emit
        self._lines: dict[Hashable, list[Claim]] = {}
        self._arrivals: dict[str, int] = {}
        # One ticket at a time for each set of resources, so that our own order holds among them.
        self._ticketed: dict[tuple[str, ...], Claim] = {}
        self._blocked_since: dict[Hashable, float] = {}
        self._withheld_since: dict[Hashable, float] = {}
        self._told: dict[str, str] = {}

    def add(self, claim: Claim) -> None:
        """A retry gets its old place back."""
        claim.arrival = self._arrivals.setdefault(claim.name, len(self._arrivals))
        bisect.insort(self._lines.setdefault(claim.line, []), claim, key=_rank)

    def remove(self, claim: Claim) -> None:
        """Withdraw it if it still waits."""
        line = self._lines.get(claim.line, [])
        at = bisect.bisect_left(line, _rank(claim), key=_rank)
        if at < len(line) and line[at] is claim:
            self._take_out(claim)
            self._ledger.release(claim.name)

    def claims(self) -> list[Claim]:
        return [claim for line in self._lines.values() for claim in line]

    def give_up(self, error: MachineError) -> None:
        for claim in self.claims():
            self.remove(claim)
            claim.give_up(error)

    def is_worth_queueing(self, resources: Resources) -> bool:
        """Whether this run's own jobs leave enough. Other runs' may never, but for a ticket."""
        ours = self._ledger.holders - self._ledger.others.keys() - self._ledger.withheld.keys()
        return ours.isdisjoint(resources.required) and resources.request("", None, ours) is not None

    def grant(self) -> None:
        """Start every claim that may start now."""
        while True:
            offers, withheld = self._offers(), set(self._ledger.withheld)
            if any(claim.in_container for claim in offers):
                self._ledger.expect_containers()
            lease = self._ledger.turn(
                list(offers.values()),
                queueing=self._queue(offers),
                with_port={claim.name for claim in offers if claim.resources.port},
                unready=self._strangers.unchecked
                & {gpu for c in offers for gpu in c.resources.gpus},
            )
            self._strangers.note(self._ledger.holders)
            if lease is None:
                # The offers left out what was withheld before this turn.
                if withheld - self._ledger.withheld.keys():
                    continue
                break
            claim = next(claim for claim in offers if claim.name == lease.name)
            self._take_out(claim)
            claim.start(
                Allocation(
                    claim.resources.among(lease.resources), lease.port, (self._ledger.alive,)
                )
            )
        for claim in self._ticketed.values():
            if claim in offers and (obstacle := self._obstacle(claim)):
                self._tell(claim, f"for {obstacle}")

    def _queue(self, offers: Collection[Claim]) -> list[str]:
        """The names of those that hold a ticket, or get one now."""
        queued = sum(claim in offers for claim in self._ticketed.values())
        for claim in offers:
            if queued >= _MOST_TICKETS:
                break
            if claim.resources.names and self._ticketed.get(claim.resources.names) not in offers:
                self._ticketed[claim.resources.names] = claim
                queued += 1
        return [claim.name for claim in self._ticketed.values()]

    def _obstacle(self, claim: Claim) -> str:
        """Nothing, if it only waits for this run's own jobs."""
        held = (self._ledger.others.get(name) for name in claim.resources.names)
        return self._ledger.hindrance or ", ".join(sorted(set(filter(None, held)))[:3])

    def _offers(self) -> dict[Claim, Request]:
        offers = {}
        queued = defaultdict(list)
        for claim in self._ticketed.values():
            queued[claim.line].append(claim)
        for key, line in list(self._lines.items()):
            if not line:
                continue
            ready = line[0].can_start()
            if self._waits_for_withheld(line, ready=ready):
                continue
            if (busy := self._in_strangers_hands(line, ready=ready)) is None or not ready:
                continue
            for claim in dict.fromkeys((*queued[key], *line[:_OFFERED], line[-1])):
                if request := claim.resources.request(claim.name, claim.seconds, busy):
                    offers[claim] = request
        return dict(sorted(offers.items(), key=lambda offer: _rank(offer[0])))

    def _waits_for_withheld(self, line: list[Claim], *, ready: bool) -> bool:
        """Whether it cannot do without what is kept for a container that is out of reach.

        Nobody can say when that ends, so the wait has a limit.
        """
        first, withheld = line[0], self._ledger.withheld
        resources = first.resources
        if not withheld or (
            withheld.keys().isdisjoint(resources.required) and resources.request("", None, withheld)
        ):
            self._withheld_since.pop(first.line, None)
            return False
        if not ready:
            return True
        who = ", ".join(sorted({withheld[name] for name in resources.names if name in withheld}))
        limit = first.busy_timeout
        if first.in_container:
            limit = _ENGINE_SECONDS if limit is None else min(limit, _ENGINE_SECONDS)
        since = self._withheld_since.setdefault(first.line, time.monotonic())
        if limit is None or time.monotonic() - since <= limit:
            self._tell(first, f"for {who}")
            return True
        error = MachineError(
            f"what it needs is withheld for {who}; waited {duration(limit)}",
            "start the engine again, so that the container can be removed; if that engine is "
            "gone for good, end all runs and empty the folder leases in MATRIXKIT_LOCK_DIR",
            cause="daemon",
        )
        for claim in list(line):
            self.remove(claim)
            claim.give_up(error)
        return True

    def _in_strangers_hands(self, line: list[Claim], *, ready: bool) -> dict[str, str] | None:
        """None while the line cannot have what it needs for that reason.

        Its limit starts once it is `ready`: a stranger may well leave during a long set-up.
        """
        first = line[0]
        if not first.resources.gpus:
            return {}
        try:
            if (busy := self._strangers.look(first.resources.gpus)) is None:
                return None
            if first.resources.request(first.name, None, busy):
                self._blocked_since.pop(first.line, None)
                return busy
            if ready:
                self._wait_for_strangers(first, busy)
        except MachineError as error:
            for claim in list(line):
                self.remove(claim)
                claim.give_up(error)
        return None

    def _wait_for_strangers(self, claim: Claim, busy: dict[str, str]) -> None:
        who = who_is_in_the_way(claim.resources, busy)
        limit = claim.busy_timeout
        since = self._blocked_since.setdefault(claim.line, time.monotonic())
        if limit is not None and time.monotonic() - since > limit:
            raise MachineError(
                f"{who}, which matrixkit did not start; waited {duration(limit)}",
                "end that process, hide the GPU with CUDA_VISIBLE_DEVICES, or raise busy_timeout",
                cause="device",
            )
        self._tell(claim, f"up to {duration(limit)}: {who}" if limit else who)

    def _tell(self, claim: Claim, reason: str) -> None:
        if self._told.get(claim.name) != reason:
            self._told[claim.name] = reason
            self._emit(CellWaiting(claim.name, reason))

    def _take_out(self, claim: Claim) -> None:
        self._lines[claim.line].remove(claim)
        if not self._lines[claim.line]:
            del self._lines[claim.line]
            self._blocked_since.pop(claim.line, None)
            self._withheld_since.pop(claim.line, None)
        if self._ticketed.get(claim.resources.names) is claim:
            del self._ticketed[claim.resources.names]
        self._told.pop(claim.name, None)

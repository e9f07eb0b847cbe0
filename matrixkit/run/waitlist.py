"""The jobs of one run that wait for devices, and the order in which they ask for them."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from matrixkit.agent.granting import Request
from matrixkit.agent.ledger import Ledger, LedgerBusyError
from matrixkit.machines.local import Held, Needs
from matrixkit.model.errors import MachineError
from matrixkit.model.events import CellWaiting, Emit
from matrixkit.model.text import duration
from matrixkit.run.strangers import Strangers

# Of cells that are alike, only the first few and the shortest can be the next to start.
_OFFERED = 4


@dataclass(eq=False)
class Claim:
    name: str
    needs: Needs
    # Claims with the same line can start at the same moments.
    line: Hashable
    can_start: Callable[[], bool]
    start: Callable[[Held], None]
    give_up: Callable[[MachineError], None]
    # Expected device-seconds. The most go first.
    weight: float
    seconds: float | None = None
    busy_timeout: float | None = None
    arrival: int = 0


def _rank(claim: Claim) -> tuple[float, int]:
    return -claim.weight, claim.arrival


class Waitlist:
    def __init__(self, ledger: Ledger, strangers: Strangers, emit: Emit) -> None:
        self._ledger = ledger
        self._strangers = strangers
        self._emit = emit
        self._lines: dict[Hashable, list[Claim]] = {}
        self._arrivals = itertools.count()
        # One ticket at a time for each set of resources, so that our own order holds among them.
        self._ticketed: dict[tuple[str, ...], Claim] = {}
        self._blocked_since: dict[Hashable, float] = {}
        self._told: dict[str, str] = {}

    def add(self, claim: Claim) -> None:
        claim.arrival = next(self._arrivals)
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

    def is_free(self, needs: Needs) -> bool:
        """As of the last turn, and whatever the queue says."""
        return needs.request("", None, self._ledger.holders) is not None

    def grant(self) -> None:
        """Start every claim that may start now."""
        while True:
            offers = self._offers()
            for claim in offers:
                if (
                    claim.needs.resources
                    and self._ticketed.get(claim.needs.resources) not in offers
                ):
                    self._ticketed[claim.needs.resources] = claim
            try:
                lease = self._ledger.turn(
                    list(offers.values()),
                    queueing=[claim.name for claim in self._ticketed.values()],
                    with_port=[claim.name for claim in offers if claim.needs.port],
                )
            except LedgerBusyError:
                return
            if lease is None:
                break
            claim = next(claim for claim in offers if claim.name == lease.name)
            self._take_out(claim)
            claim.start(Held(claim.needs.among(lease.resources), lease.port, (self._ledger.alive,)))
        for claim in self._ticketed.values():
            held = (self._ledger.others.get(name) for name in claim.needs.resources)
            if claim in offers and (holders := sorted(set(filter(None, held)))):
                self._tell(claim, f"waiting for {', '.join(holders[:3])}")

    def _offers(self) -> dict[Claim, Request]:
        offers = {}
        for line in list(self._lines.values()):
            if (
                not line
                or (busy := self._in_strangers_hands(line)) is None
                or not line[0].can_start()
            ):
                continue
            queued = [c for c in self._ticketed.values() if c.line == line[0].line]
            for claim in (*queued, *line[:_OFFERED], line[-1]):
                if request := claim.needs.request(claim.name, claim.seconds, busy):
                    offers[claim] = request
        return dict(sorted(offers.items(), key=lambda offer: _rank(offer[0])))

    def _in_strangers_hands(self, line: list[Claim]) -> dict[str, str] | None:
        """None while the line cannot have what it needs for that reason."""
        first = line[0]
        if not any(device.uuid for device in first.needs.choices):
            return {}
        try:
            if (busy := self._strangers.look(self._ledger.holders)) is None:
                return None
            if first.needs.request(first.name, None, busy):
                self._blocked_since.pop(first.line, None)
                return busy
            self._wait_for_strangers(first, busy)
        except MachineError as error:
            for claim in list(line):
                self.remove(claim)
                claim.give_up(error)
        return None

    def _wait_for_strangers(self, claim: Claim, busy: dict[str, str]) -> None:
        names = {device.resource: f"GPU {device.id}" for device in claim.needs.choices}
        taken = [name for name in claim.needs.resources if name in busy]
        who = "; ".join(f"{names.get(name, name)} is used by {busy[name]}" for name in taken[:3])
        limit = claim.busy_timeout
        since = self._blocked_since.setdefault(claim.line, time.monotonic())
        if limit is not None and time.monotonic() - since > limit:
            raise MachineError(
                f"{who}, which matrixkit did not start; waited {duration(limit)}",
                "end that process, hide the GPU with CUDA_VISIBLE_DEVICES, or raise busy_timeout",
                cause="device",
            )
        self._tell(claim, f"waiting{f' up to {duration(limit)}' if limit else ''}: {who}")

    def _tell(self, claim: Claim, reason: str) -> None:
        if self._told.get(claim.name) != reason:
            self._told[claim.name] = reason
            self._emit(CellWaiting(claim.name, reason))

    def _take_out(self, claim: Claim) -> None:
        self._lines[claim.line].remove(claim)
        if not self._lines[claim.line]:
            del self._lines[claim.line]
            self._blocked_since.pop(claim.line, None)
        if self._ticketed.get(claim.needs.resources) is claim:
            del self._ticketed[claim.needs.resources]
        self._told.pop(claim.name, None)

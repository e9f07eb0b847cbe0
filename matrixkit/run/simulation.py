"""How long a run would take: the real granting of devices, on a made-up clock."""

from __future__ import annotations

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from msgspec import Struct

from matrixkit.agent.granting import Lease, Request, grants
from matrixkit.backends.registry import Backends
from matrixkit.prepare.runtimes import Placement
from matrixkit.run.device_queue import offered


class Capacity(Struct, frozen=True):
    """What limits the cells that run at once, apart from devices."""

    # From `-j` or `max_parallel`.
    limit: int | None
    # Without that: how many cells that lease no device the cell's machine takes.
    max_jobs: Callable[[Placement], int]

    @classmethod
    def of(cls, backends: Backends, limit: int | None) -> Capacity:
        return cls(limit, lambda placement: backends.machine(placement.settings).max_jobs)


def wall_seconds(
    ordered: Sequence[Placement], seconds: Mapping[str, float], capacity: Capacity
) -> float:
    """Give the time at which the last cell ends, if they ask for their devices in that order."""
    return _Simulation(ordered, seconds, capacity).run()


class _Simulation:
    """A cell is known by its position in the order."""

    def __init__(
        self, ordered: Sequence[Placement], seconds: Mapping[str, float], capacity: Capacity
    ) -> None:
        self._cells = ordered
        self._seconds = [seconds[each.cell.id] for each in ordered]
        self._capacity = capacity
        self._now = 0.0
        self._queues: dict[Hashable, list[int]] = defaultdict(list)
        # A heap of cells by their ends.
        self._running: list[tuple[float, int]] = []
        self._leases: dict[str, dict[int, Lease]] = defaultdict(dict)
        self._without_devices: Counter[str] = Counter()
        self._pending_needs: Counter[int] = Counter()
        self._dependants: dict[int, list[int]] = defaultdict(list)

    def run(self) -> float:
        positions = {each.cell.id: at for at, each in enumerate(self._cells)}
        for at, placement in enumerate(self._cells):
            for need in positions.keys() & placement.cell.needs:
                self._dependants[positions[need]].append(at)
                self._pending_needs[at] += 1
            if not self._pending_needs[at]:
                self._enqueue(at)
        while True:
            while self._start_next():
                pass
            if not self._running:
                return self._now
            self._now = self._running[0][0]
            while self._running and self._running[0][0] == self._now:
                self._end(heapq.heappop(self._running)[1])

    def _enqueue(self, at: int) -> None:
        placement = self._cells[at]
        bisect.insort(self._queues[placement.machine_name, placement.resources], at)

    def _start_next(self) -> bool:
        queues = [each for each in self._queues.values() if each and self._has_room(each[0])]
        by_machine: dict[str, list[int]] = defaultdict(list)
        for at in sorted(at for queue in queues for at in offered(queue)):
            by_machine[self._cells[at].machine_name].append(at)
        return any(self._start_one_of(waiting, machine) for machine, waiting in by_machine.items())

    def _has_room(self, at: int) -> bool:
        placement = self._cells[at]
        if self._capacity.limit is not None:
            return len(self._running) < self._capacity.limit
        if placement.resources.choices:
            return True
        return self._without_devices[placement.machine_name] < self._capacity.max_jobs(placement)

    def _start_one_of(self, waiting: Sequence[int], machine: str) -> bool:
        requests = list(filter(None, map(self._request, waiting)))
        # The first in line keeps the others from delaying it.
        requests[:1] = [replace(each, ticket=0) for each in requests[:1]]
        granted = next(grants(requests, self._leases[machine].values(), self._now), None)
        if granted is None:
            return False
        request, resources = granted
        at = int(request.name)
        placement, end = self._cells[at], self._now + self._seconds[at]
        self._queues[machine, placement.resources].remove(at)
        heapq.heappush(self._running, (end, at))
        self._leases[machine][at] = Lease(request.name, resources, end)
        self._without_devices[machine] += not placement.resources.choices
        return True

    def _request(self, at: int) -> Request | None:
        return self._cells[at].resources.request(str(at), self._seconds[at], ())

    def _end(self, at: int) -> None:
        placement = self._cells[at]
        del self._leases[placement.machine_name][at]
        self._without_devices[placement.machine_name] -= not placement.resources.choices
        for dependant in self._dependants[at]:
            self._pending_needs[dependant] -= 1
            if not self._pending_needs[dependant]:
                self._enqueue(dependant)

"""The jobs of one run that wait for one machine's devices, and the order in which they ask."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TypeVar

from matrixkit.backends.protocol import AllocationRequest, Machine, Refusal, Waiting
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.running import Orphan
from matrixkit.model.errors import MachineError
from matrixkit.model.events import CellWaiting, Emit, WaitEnded

T = TypeVar("T")
_OFFERED = 4
_rank = attrgetter("rank")


def offered(alike: Sequence[T]) -> list[T]:
    """Of jobs that are alike, only the first few and the last, which is short, ask for devices."""
    return list(dict.fromkeys([*alike[:_OFFERED], alike[-1]]))


@dataclass(eq=False)
class QueuedJob:
    request: AllocationRequest
    # The lowest goes first.
    rank: tuple[float, int]
    # Whether devices are all that it lacks.
    can_start: Callable[[], bool]
    start: Callable[[Allocation], None]
    refuse: Callable[[MachineError], None]
    # What the user was last told of its wait.
    reason: str = ""


class DeviceQueue:
    """Use it from the scheduler's thread."""

    def __init__(self, machine: Machine, emit: Emit) -> None:
        self._machine = machine
        self._emit = emit
        self.jobs: dict[str, QueuedJob] = {}
        machine.queued = self.jobs.keys()
        # Each in the order of rank.
        self._groups: dict[Hashable, list[QueuedJob]] = {}
        self._allocations: dict[str, Allocation] = {}

    def add(self, job: QueuedJob) -> None:
        self.jobs[job.request.name] = job
        bisect.insort(self._groups.setdefault(job.request.group, []), job, key=_rank)

    def withdraw(self, name: str) -> None:
        """Take the job out if it still waits."""
        if name in self.jobs:
            self._remove(name)
            self._machine.release(name)

    def release(self, name: str, orphans: Sequence[Orphan] = ()) -> None:
        """Free the job's allocation, if it got one."""
        if self._allocations.pop(name, None):
            self._machine.release(name, orphans)

    def leaves_room_for(self, resources: Resources) -> bool:
        """Whether this run's own jobs leave enough.

        Those of other runs do not count, as they may leave no room until a cell queues for it.
        """
        ours: set[str] = set()
        for allocation in self._allocations.values():
            ours.update(device.resource for device in allocation.devices)
            ours.update(allocation.resources.required)
        return resources.can_do_without(ours)

    def grant(self) -> None:
        """Start every job that may start now."""
        has_started = True
        while has_started:
            has_started = False
            try:
                answers = self._machine.poll(self._requests())
            except MachineError as error:
                self._refuse(list(self.jobs.values()), error)
                return
            for answer in answers:
                job = self.jobs.get(answer.name)
                if job is None:
                    # What an earlier answer led to has withdrawn it.
                    continue
                if isinstance(answer, Waiting):
                    self._tell(job, answer.reason)
                elif isinstance(answer, Refusal):
                    self._refuse(list(self._groups[job.request.group]), answer.error)
                else:
                    self._remove(answer.name)
                    self._allocations[answer.name] = answer
                    job.start(answer)
                    has_started = True

    def _requests(self) -> list[AllocationRequest]:
        asking: list[QueuedJob] = []
        not_ready = []
        for group in self._groups.values():
            if group[0].can_start():
                asking += offered(group)
            else:
                not_ready.append(replace(group[0].request, ready=False))
        asking.sort(key=_rank)
        return [job.request for job in asking] + not_ready

    def _refuse(self, jobs: list[QueuedJob], error: MachineError) -> None:
        for job in jobs:
            if job.request.name in self.jobs:
                self.withdraw(job.request.name)
                job.refuse(error)

    def _tell(self, job: QueuedJob, reason: str) -> None:
        if job.reason != reason:
            job.reason = reason
            self._emit(CellWaiting(job.request.name, reason))

    def _remove(self, name: str) -> None:
        job = self.jobs.pop(name)
        if job.reason:
            self._emit(WaitEnded(name))
        group = self._groups[job.request.group]
        group.remove(job)
        if not group:
            del self._groups[job.request.group]

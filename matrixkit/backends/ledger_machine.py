"""What all machines share whose devices are granted by a ledger of leases."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from matrixkit.agent.granting import Request
from matrixkit.agent.ledger import Update, View
from matrixkit.backends.devices.foreign_processes import ForeignProcesses, describe_blockers
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.lock_folder import lock_folder_fault
from matrixkit.backends.protocol import (
    AllocationRequest,
    Answer,
    AttachedDevices,
    Machine,
    Refusal,
    Waiting,
)
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.withholding import Withholding
from matrixkit.executors.running import Orphan
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import DeviceCount, Settings
from matrixkit.model.text import duration

# Every process weighs every ticket at each exchange.
_MOST_TICKETS = 16
# It also reads the names of the waiting jobs, which are there for `status`.
_MOST_NAMED = 200
# A job in a container needs the engine too, so it gives up on a withheld device sooner.
_ENGINE_SECONDS = 30.0


class LedgerMachine(Machine):
    def __init__(
        self, hardware: Hardware, exchange: Callable[[Update], View], note: Callable[[str], None]
    ) -> None:
        """`exchange` is `Ledger.exchange`, or stands for it and may answer at a later call."""
        self.hardware = hardware
        self._exchange = exchange
        self._view = View()
        self._foreign = ForeignProcesses(hardware.foreign_processes)
        self._withholding = Withholding(self._remove_dead_runs_containers, note)
        self._granted: dict[str, Allocation] = {}
        self._released: list[str] = []
        self._withheld: list[tuple[str, str]] = []
        self._pinned: set[str] = set()
        self._uses_containers = False
        # One ticket at a time for each set of resources, so that the run's order holds among them.
        self._ticketed: dict[tuple[str, ...], AllocationRequest] = {}
        # Since when each group has waited for a foreign process, and for a withheld lease.
        self._blocked_since: dict[Hashable, float] = {}
        self._withheld_since: dict[Hashable, float] = {}
        self._unreadable_since: float | None = None

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        return self.hardware.resolve(settings, count)

    def facts(self, settings: Settings) -> dict[str, str]:
        return self.hardware.facts(settings)

    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> AbstractContextManager[AttachedDevices]:
        return nullcontext(self.hardware.attach(allocation, settings))

    def poll(self, requests: Sequence[AllocationRequest]) -> list[Answer]:
        self._released += self._withholding.advance(self._view.uncleaned)
        while True:
            withheld = self._view.withheld
            offers, answers = self._screen(requests)
            self._ask_ledger(offers)
            if lease := self._view.granted:
                [granted] = [request for request in offers if request.name == lease.name]
                return [*answers, self._allocate(granted, lease.resources, lease.port)]
            # If a withheld lease has just ended, requests that were screened out may now fit.
            if withheld.keys() <= self._view.withheld.keys():
                return [*answers, *self._explain(offers)]

    def release(self, name: str, orphans: Sequence[Orphan] = ()) -> None:
        self._drop_ticket(name)
        allocation = self._granted.pop(name, None)
        if orphans and allocation and allocation.resources.names:
            new_name = self._withholding.withhold(name, orphans)
            self._withheld.append((name, new_name))
        else:
            self._released.append(name)

    def pin(self, snapshot_id: str) -> None:
        self._pinned.add(snapshot_id)

    def _remove_dead_runs_containers(self) -> None:
        self.executor(containers=True).clean("dead_runs")

    def _screen(
        self, requests: Sequence[AllocationRequest]
    ) -> tuple[dict[AllocationRequest, Request], list[Answer]]:
        """Find the requests to put to the ledger, and answer for groups that something blocks."""
        answers: list[Answer] = []
        # For each group that may ask now, the devices that it must do without.
        unusable: dict[Hashable, Collection[str]] = {}
        first_of_group = {request.group: request for request in reversed(requests)}
        for timers in (self._blocked_since, self._withheld_since):
            for group in timers.keys() - first_of_group.keys():
                del timers[group]
        for group, first in reversed(first_of_group.items()):
            try:
                self._limit_wait_for_unreadable(first)
                reason = self._wait_for_withheld(first)
                if reason is None:
                    busy = self._foreign.busy_gpus(first.resources.gpus)
                    if busy is None:
                        continue
                    reason = self._wait_for_foreign_processes(first, busy)
                    if reason is None and first.ready:
                        unusable[group] = busy
            except MachineError as error:
                self._blocked_since.pop(group, None)
                self._withheld_since.pop(group, None)
                answers.append(Refusal(first.name, error))
                continue
            if reason:
                answers.append(Waiting(first.name, reason))
        offers = {}
        for request in (*requests, *self._ticketed.values()):
            if request.group in unusable:
                busy_gpus = unusable[request.group]
                if offer := request.resources.request(request.name, request.seconds, busy_gpus):
                    offers[request] = offer
        return offers, answers

    def _limit_wait_for_unreadable(self, request: AllocationRequest) -> None:
        """Raise MachineError once an entry that cannot be read has blocked it for too long."""
        limit = request.busy_timeout
        if not self._view.has_unreadable:
            self._unreadable_since = None
            return
        self._unreadable_since = self._unreadable_since or time.monotonic()
        waited = time.monotonic() - self._unreadable_since
        if request.resources.names and limit is not None and waited > limit:
            raise MachineError(
                f"waited {duration(limit)} for {self._view.wait_reason}",
                "if that run and its containers have ended, remove the file",
                cause="lease",
            )

    def _wait_for_withheld(self, request: AllocationRequest) -> str | None:
        """Say why it waits, if it needs what is kept for a container that is out of reach.

        Nobody can say when that ends, so the wait has a limit. Raises MachineError after it.
        """
        withheld = self._view.withheld
        if not withheld or request.resources.can_do_without(withheld):
            self._withheld_since.pop(request.group, None)
            return None
        if not request.ready:
            return ""
        holders = {withheld[name] for name in request.resources.names if name in withheld}
        who = ", ".join(sorted(holders))
        limit = request.busy_timeout
        if request.in_container and (limit is None or limit > _ENGINE_SECONDS):
            limit = _ENGINE_SECONDS
        since = self._withheld_since.setdefault(request.group, time.monotonic())
        if limit is not None and time.monotonic() - since > limit:
            raise MachineError(
                f"what it needs is withheld for {who}; waited {duration(limit)}",
                "start the engine again, so that the container can be removed; if that engine is "
                "gone for good, end all runs and empty the folder leases in MATRIXKIT_LOCK_DIR",
                cause="daemon",
            )
        return f"for {who}"

    def _wait_for_foreign_processes(
        self, request: AllocationRequest, busy: dict[str, str]
    ) -> str | None:
        """Say why it waits, if too many GPUs are `busy`. Raises MachineError after its limit."""
        if not busy or request.resources.request(request.name, None, busy):
            self._blocked_since.pop(request.group, None)
            return None
        if not request.ready:
            return ""
        who = describe_blockers(request.resources, busy)
        limit = request.busy_timeout
        since = self._blocked_since.setdefault(request.group, time.monotonic())
        if limit is not None and time.monotonic() - since > limit:
            raise MachineError(
                f"{who}, which matrixkit did not start; waited {duration(limit)}",
                "end that process, hide the GPU with CUDA_VISIBLE_DEVICES, or raise busy_timeout",
                cause="device",
            )
        return f"up to {duration(limit)}: {who}" if limit else who

    def _ask_ledger(self, offers: dict[AllocationRequest, Request]) -> None:
        self._choose_ticket_holders(offers)
        if any(request.in_container for request in offers):
            self._uses_containers = True
        gpus = {gpu for request in offers for gpu in request.resources.gpus}
        update = Update(
            requests=tuple(offers.values()),
            queueing=tuple(request.name for request in self._ticketed.values()),
            with_port=tuple(request.name for request in offers if request.resources.port),
            unready=tuple(sorted(self._foreign.unchecked & gpus)),
            withheld=tuple(self._withheld),
            released=tuple(self._released),
            pinned=tuple(sorted(self._pinned)),
            containers=self._uses_containers,
            cleaned=tuple(sorted(self._withholding.cleaned)),
            unanswered=tuple(sorted(self._withholding.unanswered)),
            queued=tuple(islice(self.queued, _MOST_NAMED)),
            more_queued=max(0, len(self.queued) - _MOST_NAMED),
        )
        self._withheld.clear()
        self._released.clear()
        try:
            self._view = self._exchange(update)
        except OSError as error:
            raise lock_folder_fault(error) from None
        self._foreign.note_leased(self._view.leased)

    def _choose_ticket_holders(self, offered: Collection[AllocationRequest]) -> None:
        tickets = sum(request in offered for request in self._ticketed.values())
        best: dict[tuple[str, ...], AllocationRequest] = {}
        for request in offered:
            if request.resources.names:
                best.setdefault(request.resources.names, request)
        for names, request in best.items():
            if self._ticketed.get(names) in offered:
                if request.overtakes:
                    self._ticketed[names] = request
            elif tickets < _MOST_TICKETS:
                self._ticketed[names] = request
                tickets += 1

    def _drop_ticket(self, name: str) -> None:
        self._ticketed = {key: each for key, each in self._ticketed.items() if each.name != name}

    def _allocate(
        self, request: AllocationRequest, leased: tuple[str, ...], port: int | None
    ) -> Allocation:
        self._drop_ticket(request.name)
        devices = request.resources.among(leased)
        self._granted[request.name] = Allocation(request.name, request.resources, devices, port)
        return self._granted[request.name]

    def _explain(self, offered: Collection[AllocationRequest]) -> list[Waiting]:
        """Say what each ticket waits for, unless that is only this run's own jobs."""
        answers = []
        others = self._view.others
        for request in self._ticketed.values():
            holders = {others[name] for name in request.resources.names if name in others}
            obstacle = self._view.wait_reason or ", ".join(sorted(holders)[:3])
            if obstacle and request in offered:
                answers.append(Waiting(request.name, f"for {obstacle}"))
        return answers

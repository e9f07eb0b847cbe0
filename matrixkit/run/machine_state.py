"""A machine, and what one run keeps for it: its queue, its executors and its snapshots."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from matrixkit.backends.foreign_processes import ForeignProcesses
from matrixkit.backends.protocol import Machine
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.config.lock import Lock
from matrixkit.executors import strays
from matrixkit.executors.protocol import Snapshot
from matrixkit.model.errors import StoppedError
from matrixkit.model.events import Emit
from matrixkit.model.settings import Settings
from matrixkit.prepare.bases import Bases, Once
from matrixkit.prepare.builder import Builder
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.tasks import Tasks
from matrixkit.run.device_queue import Claim, DeviceQueue
from matrixkit.run.options import RunOptions
from matrixkit.run.withholding import Withholding
from matrixkit.run.workers import TICK, Workers


class MachineState:
    def __init__(
        self,
        machine: Machine,
        options: RunOptions,
        lock: Lock,
        host_environment: HostEnvironment,
        tasks: Tasks,
        workers: Workers,
        emit: Emit,
    ) -> None:
        self.machine, self.leases = machine, machine.leases
        self._workers, self._cancel, self._hidden = workers, tasks.cancel, host_environment.hidden
        self.bases = Bases(machine, tasks, lock, fresh=options.fresh, clear=options.clear_caches)
        self.waitlist = DeviceQueue(self.leases, ForeignProcesses(machine.hardware.strangers), emit)
        self.builder = Builder(
            machine=machine,
            host_environment=host_environment,
            tasks=tasks,
            lease=self._lease_for_step,
            protect=self._protect,
            fresh=options.fresh,
            once=Once(),
        )
        # After a fault of its engine, no container is started until then.
        self.engine_rests_until = 0.0
        self.withholding = Withholding(machine, tasks.note)
        self._step_numbers = itertools.count(1)

    def _protect(self, snapshot: Snapshot) -> None:
        self._workers.post(partial(self.leases.use_snapshot, snapshot.id))

    @contextmanager
    def _lease_for_step(
        self, title: str, resources: Resources, settings: Settings
    ) -> Iterator[Allocation]:
        """A worker waits here while the scheduler's thread asks on its behalf."""
        granted: Future[Allocation] = Future()
        name = self._hidden.mask_text(f"{title} ({next(self._step_numbers)})")
        claim = Claim(
            name=name,
            resources=resources,
            line=name,
            can_start=lambda: True,
            start=granted.set_result,
            give_up=granted.set_exception,
            # Cells are waiting for it.
            weight=math.inf,
            busy_timeout=settings.busy_timeout,
            in_container=settings.in_container,
        )
        left: list[strays.Stray] = []
        self._workers.post(partial(self.waitlist.add, claim))
        try:
            while not wait([granted], TICK).done:
                if self._cancel.is_set():
                    raise StoppedError
            with strays.collected_in(left):
                yield granted.result()
        finally:
            self._workers.post(partial(self.waitlist.remove, claim))
            self._workers.post(partial(self.withholding.release, name, resources, left))

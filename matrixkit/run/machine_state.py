"""A machine, and what one run keeps for it: its queue, its executors and its base images."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from matrixkit.backends.protocol import AllocationRequest, Machine
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.config.lock import Lock
from matrixkit.executors import orphans
from matrixkit.model.errors import StoppedError
from matrixkit.model.events import Emit
from matrixkit.model.settings import Settings
from matrixkit.prepare.bases import Bases
from matrixkit.prepare.builder import BuildContext
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.tasks import Tasks
from matrixkit.run.device_queue import DeviceQueue, QueuedJob
from matrixkit.run.options import RunOptions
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
        self.machine = machine
        self._workers = workers
        self._cancel = tasks.cancel
        self.bases = Bases(machine, tasks, lock, fresh=options.fresh, clear=options.clear_caches)
        self.queue = DeviceQueue(machine, emit)
        self.build_context = BuildContext(
            machine, host_environment, tasks, self._allocate_for_step, fresh=options.fresh
        )
        # After a fault of its engine, no container is started until then.
        self.engine_rests_until = 0.0

    @contextmanager
    def _allocate_for_step(
        self, name: str, resources: Resources, settings: Settings
    ) -> Iterator[Allocation]:
        """Hold devices for a set-up step. A worker waits here while the scheduler asks for them."""
        granted: Future[Allocation] = Future()
        request = AllocationRequest(
            name,
            resources,
            group=name,
            busy_timeout=settings.busy_timeout,
            in_container=settings.in_container,
        )
        job = QueuedJob(
            request,
            # First of all, as cells are waiting for it.
            rank=(-math.inf, 0),
            can_start=lambda: True,
            start=granted.set_result,
            refuse=granted.set_exception,
        )
        left: list[orphans.Orphan] = []
        self._workers.post(partial(self.queue.add, job))
        try:
            while not wait([granted], TICK).done:
                if self._cancel.is_set():
                    raise StoppedError
            with orphans.collected_in(left):
                yield granted.result()
        finally:
            self._workers.post(partial(self.queue.withdraw, name))
            self._workers.post(partial(self.queue.release, name, left))

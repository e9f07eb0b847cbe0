"""The workers' own executors, kept in step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.tpu_vm.chips import OnEachWorker
from matrixkit.backends.tpu_vm.running import RunningOnSlice
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
    Stored,
    Task,
)
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files


@dataclass
class SliceExecutor(Executor, SnapshotStore):
    """The first worker's snapshots stand for those of all. None outlives the VM."""

    vm: Vm
    # Provisions the VM if need be, and opens an executor on each worker.
    open_all: Callable[[StartTask], Sequence[Executor]]
    close: Callable[[], None]
    _executors: Sequence[Executor] = ()
    _snapshots: dict[str, Sequence[Snapshot]] = field(default_factory=dict)

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        self._executors = executors = self.open_all(start)

        def base_of(worker: int) -> Snapshot:
            titled = partial(_for_worker, start, worker) if len(executors) > 1 else start
            return executors[worker].base(settings, source, titled, fresh=fresh)

        with self.vm.watched():
            return self._join(parallel_map(range(len(executors)), base_of))

    @property
    def snapshots(self) -> SnapshotStore:
        return self

    def slots(self, pool_key: str) -> list[Slot]:
        with self.vm.watched():
            found = parallel_map(self._executors, lambda each: each.slots(pool_key))
        # Workers build the same things in the same slots, though not at the very same moment.
        return [slot for slot in found[0] if all(slot in slots for slots in found)]

    def reserve(self, slot: Slot) -> bool:
        """No other run uses the VM, so holding the first worker's slot is holding all."""
        return self._executors[0].reserve(slot)

    def release(self, slot: Slot) -> None:
        self._executors[0].release(slot)

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        stacks = [ExitStack() for _ in self._executors]

        def open_on(worker: int) -> Sandbox:
            opening = self._executors[worker].open(slot, self._job_for(worker, job))
            return stacks[worker].enter_context(opening)

        try:
            with self.vm.watched():
                parts = parallel_map(range(len(stacks)), open_on)
            yield RunningOnSlice(parts, self.vm, self._join)
        finally:
            with self.vm.watched():
                parallel_map(stacks, ExitStack.close)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            self.close()
        return []

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        parents = self._snapshots[parent.id]

        def find_on(worker: int) -> Snapshot | None:
            return self._executors[worker].snapshots.find(slot, key, parents[worker])

        with self.vm.watched():
            found = [each for each in parallel_map(range(len(parents)), find_on) if each]
        return self._join(found) if len(found) == len(parents) else None

    def touch(self, snapshot: Snapshot) -> None:
        """Nothing is pruned here, so the time of last use does not matter."""

    def entries(self) -> list[Stored]:
        return []

    def remove(self, snapshot_id: str) -> bool:
        return False

    def _join(self, snapshots: Sequence[Snapshot]) -> Snapshot:
        self._snapshots[snapshots[0].id] = snapshots
        return snapshots[0]

    def _job_for(self, worker: int, job: Job) -> Job:
        attachment = job.attachment
        if isinstance(attachment, OnEachWorker):
            attachment = attachment.workers[worker]
        place = {"MATRIXKIT_WORKER": str(worker), "MATRIXKIT_WORKERS": str(len(self._executors))}
        snapshot = self._snapshots[job.snapshot.id][worker]
        return replace(job, snapshot=snapshot, env={**job.env, **place}, attachment=attachment)


def _for_worker(start: StartTask, worker: int, title: str) -> AbstractContextManager[Task]:
    return start(f"{title} (worker {worker})")

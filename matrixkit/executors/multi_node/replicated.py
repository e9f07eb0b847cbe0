"""The executors of nodes that share no files, such as a TPU slice's, kept in step as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from matrixkit.agent.threads import parallel_map
from matrixkit.executors.multi_node.executor import open_on_workers
from matrixkit.executors.multi_node.nodes import Nodes
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Pulled,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
    Stored,
)
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files

T = TypeVar("T")


@dataclass
class ReplicatedExecutor(Executor, SnapshotStore):
    """Does everything on all workers. The first one's slots and snapshots stand for those of all.

    It takes the nodes to be this run's alone and to end with it, so it lists nothing for pruning.
    """

    nodes: Nodes
    # Starts the nodes if need be, and opens an executor on each.
    open_executors: Callable[[StartTask], Sequence[Executor]]
    close: Callable[[], None]
    _executors: Sequence[Executor] = ()
    # Those of all workers, by the id of the first one's.
    _snapshots: dict[str, Sequence[Snapshot]] = field(default_factory=dict)

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        self._executors = self.open_executors(start)

        def base_on(worker: int) -> Snapshot:
            start_task = self._start_on(worker, start)
            return self._executors[worker].base(settings, source, start_task, fresh=fresh)

        return self._combine(self._on_all(base_on))

    @property
    def snapshots(self) -> SnapshotStore:
        return self

    def slots(self, pool_key: str) -> list[Slot]:
        found = self._on_all(lambda worker: self._executors[worker].slots(pool_key))
        # Workers build the same things in the same slots, though not at the very same moment.
        return [slot for slot in found[0] if all(slot in slots for slots in found)]

    def reserve(self, slot: Slot) -> bool:
        return self._executors[0].reserve(slot)

    def release(self, slot: Slot) -> None:
        self._executors[0].release(slot)

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        self._on_all(lambda worker: self._executors[worker].stage(needed_outputs, start))

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        def open_on(worker: int, own: Job) -> AbstractContextManager[Sandbox]:
            snapshot = self._snapshots[job.snapshot.id][worker]
            return self._executors[worker].open(slot, replace(own, snapshot=snapshot))

        workers = len(self._executors)
        with open_on_workers(job, workers, open_on, self.nodes, self._combine) as sandbox:
            yield sandbox

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            self.close()
        return []

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        parents = self._snapshots[parent.id]

        def find_on(worker: int) -> Snapshot | None:
            return self._executors[worker].snapshots.find(slot, key, parents[worker])

        found = [snapshot for snapshot in self._on_all(find_on) if snapshot]
        return self._combine(found) if len(found) == len(parents) else None

    def pull(
        self, keys: Sequence[str], parent: Snapshot, start: StartTask, limit: float | None
    ) -> Pulled | None:
        parents = self._snapshots[parent.id]

        def pull_on(worker: int) -> Pulled | None:
            start_task = self._start_on(worker, start)
            return self._executors[worker].snapshots.pull(keys, parents[worker], start_task, limit)

        found = [pulled for pulled in self._on_all(pull_on) if pulled]
        # Unless all have the same layers, they build them together.
        if len(found) < len(parents) or any(each.seconds != found[0].seconds for each in found):
            return None
        return Pulled(self._combine([each.snapshot for each in found]), found[0].seconds)

    def touch(self, snapshot: Snapshot) -> None:
        """Nothing is pruned here, so the time of last use does not matter."""

    def entries(self) -> list[Stored]:
        return []

    def remove(self, snapshot_id: str) -> bool:
        return False

    def _on_all(self, work: Callable[[int], T]) -> list[T]:
        """Do the work for each worker's number, all at once."""
        with self.nodes.detecting_loss():
            return parallel_map(range(len(self._executors)), work)

    def _start_on(self, worker: int, start: StartTask) -> StartTask:
        """Name the worker in the titles of its tasks, if there are several."""
        if len(self._executors) == 1:
            return start
        return lambda title: start(f"{title} (worker {worker})")

    def _combine(self, snapshots: Sequence[Snapshot]) -> Snapshot:
        self._snapshots[snapshots[0].id] = snapshots
        return snapshots[0]

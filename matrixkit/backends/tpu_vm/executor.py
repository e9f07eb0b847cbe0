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
    Job,
    Running,
    Site,
    Snapshot,
    StartTask,
    Stored,
    Task,
)
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files


@dataclass
class SliceExecutor:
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
            return self.join(parallel_map(range(len(executors)), base_of))

    def sites(self, pool_key: str) -> Iterator[Site]:
        with self.vm.watched():
            found = parallel_map(self._executors, lambda each: list(each.sites(pool_key)))
        # Workers build the same things at the same sites, though not at the very same moment.
        for first in found[0]:
            parts = [site for sites in found for site in sites if site.name == first.name]
            if len(parts) == len(found):
                yield _Sites(parts, self)

    def stored(self) -> list[Stored]:
        return []

    def remove(self, snapshot_id: str) -> bool:
        return False

    def clear_cache(self, name: str) -> list[str]:
        return []

    def sweep(self, *, dry_run: bool = False) -> list[str]:
        return []

    def tidy(self, *, dry_run: bool) -> list[str]:
        return []

    def join(self, snapshots: Sequence[Snapshot]) -> Snapshot:
        self._snapshots[snapshots[0].id] = snapshots
        return snapshots[0]

    def split(self, snapshot: Snapshot) -> Sequence[Snapshot]:
        return self._snapshots[snapshot.id]


def _for_worker(start: StartTask, worker: int, title: str) -> AbstractContextManager[Task]:
    return start(f"{title} (worker {worker})")


class _Sites:
    def __init__(self, parts: Sequence[Site], executor: SliceExecutor) -> None:
        self._parts, self._executor, self._vm = parts, executor, executor.vm
        self.name, self.shared = parts[0].name, parts[0].shared

    def try_hold(self) -> bool:
        """No other run uses the VM, so holding the first worker's is holding all."""
        return self._parts[0].try_hold()

    def release(self) -> None:
        self._parts[0].release()

    def find(self, key: str, parent: Snapshot) -> Snapshot | None:
        pairs = list(zip(self._parts, self._executor.split(parent), strict=True))
        with self._vm.watched():
            found = list(filter(None, parallel_map(pairs, lambda pair: pair[0].find(key, pair[1]))))
        return self._executor.join(found) if len(found) == len(pairs) else None

    def touch(self, snapshot: Snapshot) -> None:
        """Nothing is pruned here, so the time of last use does not matter."""

    @contextmanager
    def launch(self, job: Job) -> Iterator[Running]:
        stacks = [ExitStack() for _ in self._parts]

        def launch_on(worker: int) -> Running:
            launching = self._parts[worker].launch(self._share(job, worker))
            return stacks[worker].enter_context(launching)

        try:
            with self._vm.watched():
                parts = parallel_map(range(len(stacks)), launch_on)
            yield RunningOnSlice(parts, self._vm, self._executor.join)
        finally:
            with self._vm.watched():
                parallel_map(stacks, ExitStack.close)

    def _share(self, job: Job, worker: int) -> Job:
        attachment = job.attachment
        place = {"MATRIXKIT_WORKER": str(worker), "MATRIXKIT_WORKERS": str(len(self._parts))}
        return replace(
            job,
            snapshot=self._executor.split(job.snapshot)[worker],
            env={**job.env, **place},
            attachment=attachment.workers[worker]
            if isinstance(attachment, OnEachWorker)
            else attachment,
            # The first worker keeps the leases for all.
            locks=() if worker else job.locks,
        )

"""A TPU VM as a machine of the run. It is requested when a cell first needs it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from matrixkit.agent.granting import Lease
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.protocol import BackendContext, Leases
from matrixkit.backends.ssh.machine import SshMachine
from matrixkit.backends.tpu_vm.chips import Chips, Ordered
from matrixkit.backends.tpu_vm.executor import SliceExecutor
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.protocol import Executor, StartTask
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.settings import TpuVm
from matrixkit.model.tpu_vm import shape_of


class TpuMachine:
    def __init__(self, wanted: TpuVm, context: BackendContext, retries: int) -> None:
        shape = shape_of(wanted.type)
        assert shape
        self._wanted, self._context, self._retries = wanted, context, retries
        # The same in every run, unlike the VM's own, so that runs can be compared.
        self.name = f"{wanted.type} in {wanted.zone}"
        self.vm = Vm(wanted, shape.workers, context, self._let_go)
        self._workers = [SshMachine(each, context, retries) for each in self.vm.access.targets]
        ordered = Ordered(context.pools, wanted.type, shape)
        self.hardware = Chips(ordered, [each.hardware for each in self._workers], self.vm)
        self.leases = cast(Leases, _Leases(self._workers[0].leases, self.vm))
        self._executors: dict[bool, Sequence[Executor]] = {}
        self._is_up = self._is_closed = False
        self._failure: MatrixkitError | None = None
        self._lock = threading.Lock()

    @property
    def cpus(self) -> int:
        return self._workers[0].cpus

    def clock(self) -> float:
        return self._workers[0].clock()

    def open_executor(self, *, containers: bool) -> Executor:
        # Closing with the executor comes early enough for a warning to reach the record.
        return SliceExecutor(self.vm, partial(self._open_all, containers), self.close)

    def has_image(self, image_id: str) -> bool:
        """Every VM is new."""
        return False

    @contextmanager
    def turn(self, name: str, cancel: threading.Event) -> Iterator[bool]:
        with self.vm.watched(), self._workers[0].turn(name, cancel) as ours:
            yield ours

    def is_taken(self, name: str) -> bool:
        with self.vm.watched():
            return self._workers[0].is_taken(name)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.vm.await_deletion()

    def _open_all(self, containers: bool, start: StartTask) -> Sequence[Executor]:
        with self._lock:
            self._provision(start)
            if containers not in self._executors:
                with self.vm.watched():
                    self._executors[containers] = parallel_map(
                        self._workers, lambda each: each.open_executor(containers=containers)
                    )
            return self._executors[containers]

    def _provision(self, start: StartTask) -> None:
        if self._failure is not None:
            raise self._failure
        if self._is_up:
            return
        try:
            with start(f"TPU VM {self.name}") as task:
                self.vm.start(task, self._retries)
        except MatrixkitError as error:
            self._failure = error
            raise
        self._is_up = True

    def _let_go(self) -> None:
        parallel_map(self._workers, SshMachine.close)
        for executors in list(self._executors.values()):
            for executor in executors:
                executor.close()


class _Leases:
    """The first worker's ledger, for as long as there is one. Every worker runs the same jobs."""

    def __init__(self, ledger: Leases, vm: Vm) -> None:
        self._ledger, self._vm = ledger, vm

    def turn(self, *arguments: Any, **options: Any) -> Lease | None:
        if self._vm.loss is not None:
            raise self._vm.loss
        return self._ledger.turn(*arguments, **options)

    def snapshots_in_use(self) -> set[str]:
        return set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

"""A TPU VM as a machine of the run. It is requested when a cell first needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from matrixkit.agent.ledger import Update, View
from matrixkit.agent.system import System
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.protocol import AttachedDevices, BackendContext
from matrixkit.backends.resources import Allocation, Detected, NoHardwareError
from matrixkit.backends.ssh.machine import SshMachine
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.multi_node.executor import MultiNodeExecutor, PerWorkerAttachment
from matrixkit.executors.protocol import Executor, StartTask
from matrixkit.model.errors import MachineError, MatrixkitError
from matrixkit.model.result import Device
from matrixkit.model.settings import Pool, Settings, TpuVm
from matrixkit.model.tpu_vm import Shape, shape_of


class PlannedHardware(Hardware):
    """The devices that each worker will have, going by the VM's type. Nothing is probed."""

    def __init__(self, pools: Mapping[str, Pool], tpu_type: str, shape: Shape) -> None:
        name = f"each worker of a {tpu_type}" if shape.workers > 1 else f"a {tpu_type}"
        super().__init__(pools, System(), name)
        self._shape = shape

    def _detect(self, pool: str) -> Detected:
        if pool in self._pools:
            return Detected(tuple(Device(pool=pool, id=each) for each in self._pools[pool].ids))
        count = self._shape.chips if pool == "tpu" else 0
        chips = (Device(pool=pool, id=str(n), model=self._shape.model) for n in range(count))
        return Detected(tuple(chips))


class TpuMachine(LedgerMachine):
    def __init__(self, wanted: TpuVm, context: BackendContext, retries: int) -> None:
        shape = shape_of(wanted.type)
        assert shape
        self._wanted = wanted
        self._retries = retries
        # The same in every run, unlike the VM's own, so that runs can be compared.
        self.name = f"{wanted.type} in {wanted.zone}"
        self.vm = Vm(wanted, shape.workers, context, self._disconnect)
        self._workers = [SshMachine(each, context, retries) for each in self.vm.access.targets]
        planned = PlannedHardware(context.pools, wanted.type, shape)
        super().__init__(planned, self._exchange_with_first_worker, context.note)
        self._executors: dict[bool, Sequence[Executor]] = {}
        self._is_up = False
        self._is_closed = False
        self._failure: MatrixkitError | None = None
        self._lock = threading.Lock()

    @property
    def max_jobs(self) -> int:
        return self._workers[0].max_jobs

    def clock(self) -> float:
        return self._workers[0].clock()

    def facts(self, settings: Settings) -> dict[str, str]:
        with self.vm.detecting_loss():
            found = self._workers[0].facts(settings)
        return {**found, "tpu_vm": f"{self._wanted.type} {self._wanted.version}"}

    @contextmanager
    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> Iterator[AttachedDevices]:
        hardware = [worker.hardware for worker in self._workers]
        with self.vm.detecting_loss():
            if allocation.devices:
                self._verify_devices(allocation.devices[0].pool)
            first = hardware[0].attach(allocation, settings)
            attachments = tuple(each.attachment(allocation.devices) for each in hardware)
        yield replace(first, attachment=PerWorkerAttachment(workers=attachments))

    def executor(self, *, containers: bool) -> Executor:
        # Raises UnavailableError without Google's client or credentials.
        _ = self.vm.zone
        # Closing with the executor comes early enough for a warning to reach the record.
        return MultiNodeExecutor(self.vm, partial(self._open_executors, containers), self.close)

    @contextmanager
    def lock(self, name: str, cancel: threading.Event) -> Iterator[bool]:
        with self.vm.detecting_loss(), self._workers[0].lock(name, cancel) as is_ours:
            yield is_ours

    def is_locked(self, name: str) -> bool:
        with self.vm.detecting_loss():
            return self._workers[0].is_locked(name)

    def pinned(self) -> set[str]:
        """No snapshot outlives the VM, so none is ever pruned."""
        return set()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.vm.await_deletion()

    def _verify_devices(self, pool: str) -> None:
        """Raise unless each worker has what was planned. No cell is skipped for a broken VM."""
        everything = Settings(accelerator=pool, devices="all")
        expected = self.resolve(everything).choices
        try:
            found = parallel_map(self._workers, lambda each: each.resolve(everything).choices)
        except NoHardwareError:
            found = [()]
        for actual in found:
            if actual != expected:
                raise MachineError(
                    f"a worker of {self.vm.name} has {_describe(actual)}, "
                    f"not {_describe(expected)}",
                    "check that version under tpu_vm suits its type",
                    cause="device",
                )

    def _exchange_with_first_worker(self, update: Update) -> View:
        """Every worker runs the same jobs, so the first one's ledger stands for all."""
        if self.vm.loss is not None:
            raise self.vm.loss
        return self._workers[0].ledger.exchange(update)

    def _open_executors(self, containers: bool, start: StartTask) -> Sequence[Executor]:
        with self._lock:
            self._provision(start)
            if containers not in self._executors:
                with self.vm.detecting_loss():
                    self._executors[containers] = parallel_map(
                        self._workers, lambda each: each.executor(containers=containers)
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

    def _disconnect(self) -> None:
        parallel_map(self._workers, SshMachine.close)
        for executors in list(self._executors.values()):
            for executor in executors:
                executor.clean("this_run")


def _describe(devices: Sequence[Device]) -> str:
    if not devices:
        return "no device"
    return f"{len(devices)} × {devices[0].model or devices[0].pool}"

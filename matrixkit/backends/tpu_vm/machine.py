"""TPU VMs as machines of the run. Each is requested when a cell first needs it."""

from __future__ import annotations

import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from matrixkit.agent.ledger import Update, View
from matrixkit.agent.system import System
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.checks.requirements import DeviceCheck, models_are_copied
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.hub_cache import CachedModel
from matrixkit.backends.hub_view import Ref
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.protocol import (
    AttachedDevices,
    Backend,
    BackendContext,
    Diagnostic,
    HubCache,
    State,
)
from matrixkit.backends.resources import Allocation, Detected, NoHardwareError, Resources
from matrixkit.backends.ssh.machine import SshMachine
from matrixkit.backends.tpu_vm.cleanup import clean_zones, delete_abandoned
from matrixkit.backends.tpu_vm.cloud import Zone
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.multi_node.executor import PerWorkerAttachment
from matrixkit.executors.multi_node.replicated import ReplicatedExecutor
from matrixkit.executors.protocol import Executor, StartTask
from matrixkit.model.errors import MachineError, MatrixkitError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings, TpuVm
from matrixkit.model.tpu_vm import Shape, shape_of
from matrixkit.plan.project import Project


class TpuVmBackend(Backend):
    """Cells that ask for the same share one VM. One that is taken away is replaced."""

    on_demand = True

    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._machines: list[TpuMachine] = []
        self._current: dict[TpuVm, TpuMachine] = {}
        self._remaining: Counter[TpuVm] = Counter()
        # How often each VM has been replaced since a cell last ended on it.
        self._replacements: dict[TpuVm, int] = {}
        self._zone_checks: dict[tuple[str, str], list[Diagnostic]] = {}

    def machine(self, settings: Settings) -> TpuMachine:
        assert settings.tpu_vm
        wanted = _sharing_key(settings.tpu_vm)
        current = self._current.get(wanted)
        if current is not None:
            current.vm.wait = max(current.vm.wait, settings.tpu_vm.wait)
            current.retries = max(current.retries, settings.infra_retries)
            replacements = self._replacements.get(wanted, 0)
            if current.vm.loss is None or replacements >= settings.infra_retries:
                return current
            self._replacements[wanted] = replacements + 1
            self._context.note(f"{current.vm.loss.problem}; requesting another")
        made = TpuMachine(settings.tpu_vm, self._context, settings.infra_retries)
        self._current[wanted] = made
        self._machines.append(made)
        return made

    def expect(self, settings: Settings) -> None:
        assert settings.tpu_vm
        self._remaining[_sharing_key(settings.tpu_vm)] += 1

    def finished(self, settings: Settings) -> None:
        """Release a VM when the last of its cells has a result."""
        assert settings.tpu_vm
        wanted = _sharing_key(settings.tpu_vm)
        self._remaining[wanted] -= 1
        vm = self._current[wanted].vm
        if vm.loss is None:
            self._replacements[wanted] = 0
        if not self._remaining[wanted]:
            vm.release()
            # A cell that still waits for what it needs will get another.
            del self._current[wanted]

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        """List the zone, and plan the devices. Capacity cannot be known without asking for it."""
        wanted = settings.tpu_vm
        assert wanted
        zone = (wanted.project, wanted.zone)
        if zone not in self._zone_checks:
            self._zone_checks[zone] = list(_check_zone(*zone))
        yield from self._zone_checks[zone]
        if settings.models:
            yield models_are_copied(f"each worker of a new {wanted.type}")
        if shape := shape_of(wanted.type):
            planned = PlannedHardware(self._context.pools, wanted.type, shape)
            for diagnostic in DeviceCheck(planned).check(settings):
                yield diagnostic.on(f"a new {wanted.type}")

    def clean(self, project: Project, *, dry_run: bool) -> Iterator[str]:
        return clean_zones(_zones(project), self._context.note, dry_run=dry_run)

    def close(self) -> None:
        parallel_map(self._machines, TpuMachine.close)


def _check_zone(project: str, name: str) -> Iterator[Diagnostic]:
    for program in ("ssh", "ssh-keygen"):
        if shutil.which(program) is None:
            fix = "install OpenSSH's client"
            yield Diagnostic("machine", f"there is no {program}", State.UNAVAILABLE, fix)
    try:
        zone = Zone(project, name)
    except MachineError as error:
        yield Diagnostic.from_error("machine", error)
        return
    failures: list[MachineError] = []
    for vm in delete_abandoned(zone, failures.append, dry_run=True):
        fix = "run 'matrixkit clean'"
        yield Diagnostic("leftovers", f"{vm} is still there", State.WARNING, fix)
    for failure in failures:
        yield Diagnostic.from_error("machine", failure)
    if not failures:
        yield Diagnostic("machine", f"the Cloud TPU API answers for {project} in {name}")


def _zones(project: Project) -> set[tuple[str, str]]:
    """List the zones of all cells, and of the runtimes that only `--runtime` can choose."""
    zones = set()
    for layer in project.config.runtimes.values():
        entry = layer.get("tpu_vm")
        if entry and entry.has_value_without_cell:
            written = entry.value({})
            if written.get("project") and written.get("zone"):
                zones.add((written["project"], written["zone"]))
    for cell in project.cells.values():
        for settings in cell.variants:
            if settings.tpu_vm:
                zones.add((settings.tpu_vm.project, settings.tpu_vm.zone))
    return zones


def _sharing_key(wanted: TpuVm) -> TpuVm:
    """Leave out `wait`: cells that differ only in that share a VM, and the longest counts."""
    return structs.replace(wanted, wait=0.0)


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


@dataclass(eq=False)
class _WorkersHubCaches(HubCache):
    vm: Vm
    caches: Sequence[HubCache]

    def add(self, model: CachedModel, source: Path, start: StartTask, limit: float | None) -> None:
        with self.vm.detecting_loss():
            parallel_map(self.caches, lambda each: each.add(model, source, start, limit))

    def make_view(self, refs: Sequence[Ref]) -> str:
        with self.vm.detecting_loss():
            return parallel_map(self.caches, lambda each: each.make_view(refs))[0]


class TpuMachine(LedgerMachine):
    def __init__(self, wanted: TpuVm, context: BackendContext, retries: int) -> None:
        shape = shape_of(wanted.type)
        assert shape
        self._wanted = wanted
        self.retries = retries
        # The same in every run, unlike the VM's own, so that runs can be compared.
        self.name = f"{wanted.type} in {wanted.zone}"
        self.vm = Vm(wanted, shape.workers, context, self._disconnect)
        self._workers = [SshMachine(each, context, retries) for each in self.vm.access.targets]
        self.hub_cache = _WorkersHubCaches(self.vm, [each.hub_cache for each in self._workers])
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

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        resources = super().resolve(settings, count)
        return replace(resources, port=True) if len(self._workers) > 1 else resources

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
        master = None
        # A set-up step without devices has no lease, and so no port.
        if len(self._workers) > 1 and allocation.port:
            master = (self.vm.first_internal_address, allocation.port)
            attachments = tuple(replace(each, host_network=True) for each in attachments)
        yield replace(first, attachment=PerWorkerAttachment(workers=attachments, master=master))

    def executor(self, *, containers: bool) -> Executor:
        # Raises UnavailableError without Google's client or credentials.
        _ = self.vm.zone
        # Closing with the executor comes early enough for a warning to reach the record.
        return ReplicatedExecutor(self.vm, partial(self._open_executors, containers), self.close)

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
                self.vm.start(task, self.retries)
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

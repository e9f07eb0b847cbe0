"""Which VM a cell gets, and how long that VM is kept."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.checks.diagnostic import Diagnostic, State
from matrixkit.backends.checks.requirements import DeviceCheck
from matrixkit.backends.protocol import Backend, BackendContext
from matrixkit.backends.tpu_vm.cleanup import clean_zones, delete_abandoned
from matrixkit.backends.tpu_vm.cloud import Zone
from matrixkit.backends.tpu_vm.machine import PlannedHardware, TpuMachine
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings, TpuVm
from matrixkit.model.tpu_vm import shape_of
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
            replacements = self._replacements.get(wanted, 0)
            if current.vm.loss is None or replacements >= settings.infra_retries:
                return current
            self._replacements[wanted] = replacements + 1
            self._context.note(f"{current.vm.loss.problem}; requesting another")
        made = TpuMachine(settings.tpu_vm, self._context, settings.infra_retries)
        self._current[wanted] = made
        self._machines.append(made)
        return made

    def expect(self, remaining: Collection[Settings]) -> None:
        """Release a VM when the last of its cells has a result."""
        before = self._remaining
        self._remaining = Counter(_sharing_key(each.tpu_vm) for each in remaining if each.tpu_vm)
        for wanted in before - self._remaining:
            vm = self._current[wanted].vm
            if vm.loss is None:
                self._replacements[wanted] = 0
            if not self._remaining[wanted]:
                vm.release()

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        """List the zone, and plan the devices. Capacity cannot be known without asking for it."""
        wanted = settings.tpu_vm
        assert wanted
        zone = (wanted.project, wanted.zone)
        if zone not in self._zone_checks:
            self._zone_checks[zone] = list(_check_zone(*zone))
        yield from self._zone_checks[zone]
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
        if entry and not (entry.axes or entry.clears):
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
    return replace(wanted, wait=0.0)

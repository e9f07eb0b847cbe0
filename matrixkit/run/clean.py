"""`matrixkit clean`: reclaiming what no live run needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from matrixkit.backends.protocol import Machine
from matrixkit.backends.registry import Backends, open_backends
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import Keep
from matrixkit.plan.project import Project
from matrixkit.record.history import History
from matrixkit.record.store import RunStore
from matrixkit.run.retention import Retention


def clean(
    project: Project, note: Callable[[str], None], *, everything: bool, dry_run: bool
) -> Iterator[str]:
    """Names each thing as it goes."""
    store = RunStore(project.state)
    history = History(store)
    retention = Retention(project.config.keep, history.last_passes(project.cells), history, dry_run)
    if everything:
        retention = Retention(Keep(runs=0, snapshots=0), [], history, dry_run)
    with file_errors(), open_backends(project.context, note) as backends:
        if store.ids() and not dry_run:
            history.save()
        yield from retention.prune_runs(store)
        yield from _clean_machine(backends.local, (False, True), retention, note)
        for machine, kinds in _other_machines(project, backends).items():
            try:
                for thing in _clean_machine(machine, sorted(kinds), retention, note):
                    yield f"{thing} on {machine.name}"
            except MachineError as error:
                note(f"{machine.name} was not cleaned: {error.problem}")
        if zones := _tpu_zones(project):
            from matrixkit.backends.tpu_vm.janitor import clean_zones

            yield from clean_zones(sorted(zones), note, dry_run=dry_run)


def _tpu_zones(project: Project) -> set[tuple[str, str]]:
    """Also of runtimes that no cell names, which `--runtime` can choose."""
    written = (layer.get("tpu_vm") for layer in project.config.runtimes.values())
    vms = [entry.value({}) for entry in written if entry and not (entry.axes or entry.clears)]
    named = {(vm["project"], vm["zone"]) for vm in vms if vm.get("project") and vm.get("zone")}
    used = (s.tpu_vm for cell in project.cells.values() for s in cell.variants if s.tpu_vm)
    return named | {(vm.project, vm.zone) for vm in used}


def _other_machines(project: Project, backends: Backends) -> dict[Machine, set[bool]]:
    """Those that the config names. Any of them may hold a mirror of the source."""
    found: dict[Machine, set[bool]] = {}
    for settings in (each for cell in project.cells.values() for each in cell.variants):
        if not settings.tpu_vm and (machine := backends.machine(settings)) is not backends.local:
            found.setdefault(machine, {False}).add(settings.in_container)
    return found


def _clean_machine(
    machine: Machine, kinds: Iterable[bool], retention: Retention, note: Callable[[str], None]
) -> Iterator[str]:
    """`kinds` are those of its executors: with containers, and without."""
    for containers in kinds:
        try:
            executor = machine.open_executor(containers=containers)
        except UnavailableError as error:
            note(f"containers and images were not looked at: {error.problem}")
            continue
        yield from executor.sweep(dry_run=retention.dry_run)
        yield from retention.prune_snapshots(executor, machine.leases)
        yield from executor.tidy(dry_run=retention.dry_run)

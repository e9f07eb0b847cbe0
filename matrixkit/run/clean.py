"""`matrixkit clean`: reclaiming what no live run needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator

from matrixkit.backends.protocol import Machine
from matrixkit.backends.registry import BACKENDS, Backends, open_backends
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
        for name in _backends_named(project):
            yield from backends[name].clean(project, dry_run=dry_run)


def _backends_named(project: Project) -> list[str]:
    """List those of the cells, and of the runtimes that only `--runtime` can choose."""
    names = {settings.backend for cell in project.cells.values() for settings in cell.variants}
    if sys.platform != "win32":
        for layer in project.config.runtimes.values():
            names.update(name for name in BACKENDS if name in layer)
    return sorted(names)


def _other_machines(project: Project, backends: Backends) -> dict[Machine, set[bool]]:
    """Find the lasting machines that the config names. Any may hold a mirror of the source."""
    found: dict[Machine, set[bool]] = {}
    for cell in project.cells.values():
        for settings in cell.variants:
            if backends[settings.backend].on_demand:
                continue
            machine = backends.machine(settings)
            if machine is not backends.local:
                found.setdefault(machine, {False}).add(settings.in_container)
    return found


def _clean_machine(
    machine: Machine, kinds: Iterable[bool], retention: Retention, note: Callable[[str], None]
) -> Iterator[str]:
    """`kinds` are those of its executors: with containers, and without."""
    for containers in kinds:
        try:
            executor = machine.executor(containers=containers)
        except UnavailableError as error:
            note(f"containers and images were not looked at: {error.problem}")
            continue
        yield from executor.clean("dead_runs", dry_run=retention.dry_run)
        yield from retention.prune_snapshots(executor, machine)
        yield from executor.clean("unused", dry_run=retention.dry_run)

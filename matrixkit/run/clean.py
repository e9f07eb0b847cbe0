"""`matrixkit clean`: reclaiming what no live run needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from matrixkit.executors.running import file_errors
from matrixkit.machines.fleet import visiting
from matrixkit.machines.protocol import Machine
from matrixkit.model.errors import UnavailableError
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
    with file_errors(), visiting(project.home, note) as fleet:
        if store.ids() and not dry_run:
            history.save()
        yield from retention.prune_runs(store)
        yield from _clean_machine(fleet.local, (False, True), retention, note)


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

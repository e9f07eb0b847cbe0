"""`matrixkit clean`: reclaiming what no live run needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing

from matrixkit.executors.running import file_errors
from matrixkit.model.errors import UnavailableError
from matrixkit.model.settings import Keep
from matrixkit.plan.project import Project
from matrixkit.prepare.bases import open_executor
from matrixkit.record.history import History
from matrixkit.record.store import RunStore
from matrixkit.run.bench import open_ledger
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
    with file_errors(), closing(open_ledger()[1]) as ledger:
        if store.ids() and not dry_run:
            history.save()
        yield from retention.prune_runs(store)
        for containers in (False, True):
            try:
                executor = open_executor(project.root, project.state, "", containers=containers)
            except UnavailableError as error:
                note(f"containers and images were not looked at: {error.problem}")
                continue
            yield from executor.sweep(dry_run=dry_run)
            yield from retention.prune_snapshots(executor, ledger)
            yield from executor.tidy(dry_run=dry_run)

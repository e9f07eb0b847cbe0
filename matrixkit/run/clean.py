"""Freeing space, after each run and for `matrixkit clean`. The least recently used go first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from matrixkit.backends.protocol import Machine
from matrixkit.backends.registry import BACKENDS, Backends, open_backends
from matrixkit.executors.protocol import Executor, Stored, children_first, surplus_snapshots
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import Keep
from matrixkit.plan.project import Project
from matrixkit.record.history import Entry, History
from matrixkit.record.record import read_plan
from matrixkit.record.store import RunStore
from matrixkit.run.outputs import remove_outputs


class Retention(Struct, frozen=True):
    keep: Keep
    last_passes: Sequence[Entry]
    history: History
    dry_run: bool = False
    keeps_downloads: bool = True

    def prune_runs(self, store: RunStore, spare: Collection[str] = ()) -> list[str]:
        ids = sorted(store.ids(), key=store.last_used)
        ids.reverse()
        kept = {*spare, *(entry.run_id for entry in self.last_passes)}
        # One that ended after the history was read may hold a last pass.
        kept |= {i for i in ids if not self.history.covers(i) and store.folder(i)}
        if self.keep.runs or self.last_passes:
            # Without these, an older run that is kept would pass for the latest.
            kept |= _latest(store) | self.history.runs_that_broke(self.last_passes)
        surplus = [i for i in ids[self.keep.runs :] if i not in kept and not store.is_live(i)]
        if not self.dry_run:
            for run_id in surplus:
                store.remove(run_id)
        return [f"run {run_id}" for run_id in surplus]

    def prune_snapshots(self, executor: Executor, machine: Machine) -> list[str]:
        stored = executor.snapshots.entries()
        spare = {*machine.pinned(), *(entry.snapshot for entry in self.last_passes)}
        return self._remove(executor, surplus_snapshots(stored, self.keep.snapshots, spare))

    def prune_abandoned_snapshots(self, executor: Executor, machine: Machine) -> list[str]:
        # Checkouts share snapshots, so a live run may be using one that a deleted checkout made.
        surplus = surplus_snapshots(executor.snapshots.abandoned(), 0, machine.pinned())
        removed = self._remove(executor, surplus)
        return [f"{each} of a checkout that no longer exists" for each in removed]

    def _remove(self, executor: Executor, snapshots: Sequence[Stored]) -> list[str]:
        removed = []
        for each in children_first(snapshots):
            if self.dry_run or executor.snapshots.remove(each.id):
                short_id = each.id[7:19] if each.id.startswith("sha256:") else each.id
                removed.append(f"snapshot {short_id}")
        return removed


def _latest(store: RunStore) -> set[str]:
    """Find the latest run, and if that is a one-off, the latest that is not."""
    ids = store.ids()
    for run_id in reversed(ids):
        folder = store.folder(run_id)
        plan = read_plan(folder) if folder else None
        if plan and not plan.is_one_off:
            return {run_id, ids[-1]}
    return set(ids[-1:])


def clean(
    project: Project, note: Callable[[str], None], *, everything: bool, dry_run: bool
) -> Iterator[str]:
    """Names each thing as it goes."""
    store = RunStore(project.state)
    history = History(store)
    retention = Retention(project.config.keep, history.last_passes(project.cells), history, dry_run)
    if everything:
        retention = Retention(
            Keep(runs=0, snapshots=0), [], history, dry_run, keeps_downloads=False
        )
    with file_errors(), open_backends(project.context, note) as backends:
        if store.ids() and not dry_run:
            history.save()
        yield from retention.prune_runs(store)
        for each in (store, *(RunStore(project.state / name) for name in ("blame", "shell"))):
            yield from remove_outputs(each, dry_run=dry_run)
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
            # One that pulls its snapshots has them built here. Its back end cleans the rest.
            if machine is not backends.local and not machine.pulls_snapshots:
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
        yield from retention.prune_abandoned_snapshots(executor, machine)
        yield from executor.clean("unused", dry_run=retention.dry_run)
        if not retention.keeps_downloads:
            yield from executor.clean("downloads", dry_run=retention.dry_run)

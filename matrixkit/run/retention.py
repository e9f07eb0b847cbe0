"""Keeping the disk within `keep`. The least recently used go first."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from matrixkit.backends.protocol import Machine
from matrixkit.executors.protocol import Executor, Stored, children_first
from matrixkit.model.settings import Keep
from matrixkit.record.history import Entry, History
from matrixkit.record.record import read_plan
from matrixkit.record.store import RunStore


@dataclass(frozen=True)
class Retention:
    keep: Keep
    last_passes: Sequence[Entry]
    history: History
    dry_run: bool = False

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
        surplus = children_first(surplus_snapshots(stored, self.keep.snapshots, spare))
        removed = []
        for each in surplus:
            if self.dry_run or executor.snapshots.remove(each.id):
                short_id = each.id[7:19] if each.id.startswith("sha256:") else each.id
                removed.append(f"snapshot {short_id}")
        return removed


def _latest(store: RunStore) -> set[str]:
    """Find the latest run, and if that is a repro, the latest that is not."""
    ids = store.ids()
    for run_id in reversed(ids):
        folder = store.folder(run_id)
        plan = read_plan(folder) if folder else None
        if plan and not plan.replay_of:
            return {run_id, ids[-1]}
    return set(ids[-1:])


def surplus_snapshots(
    stored: Sequence[Stored], most: int, spare: Iterable[str | None]
) -> list[Stored]:
    """List those beyond the `most` recent. The layers under a kept snapshot do not count."""
    parents = {each.id: each.parent for each in stored}
    kept: set[str] = set()

    def keep(snapshot_id: str | None) -> None:
        while snapshot_id in parents and snapshot_id not in kept:
            kept.add(snapshot_id)
            snapshot_id = parents[snapshot_id]

    for each in sorted(children_first(stored), key=lambda each: each.last_used, reverse=True):
        if most > 0 and each.id not in kept:
            most -= 1
            keep(each.id)
    for snapshot_id in spare:
        keep(snapshot_id)
    return [each for each in stored if each.id not in kept]

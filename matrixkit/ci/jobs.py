"""The plan job's work: the shards to run, and a record of the cells that they must report."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrixkit.config.ci import MAX_JOBS
from matrixkit.model.cell import NO_RUNNER, Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.text import counted, digest, utc_day
from matrixkit.plan import needs, shards
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Selection
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.sharing import has_image_snapshots
from matrixkit.record.format import Plan
from matrixkit.record.origin import find_origin
from matrixkit.record.store import RunStore, new_run_id
from matrixkit.record.writer import RecordWriter


@dataclass(frozen=True)
class Job:
    number: int
    # For `--runner` and `--shard`.
    runner: str
    shard: str
    runs_on: Sequence[str]
    cells: int
    # False if all are skipped or in quarantine: `run` then exits 3, through no fault of theirs.
    decisive: bool


def plan_jobs(
    selection: Selection, limit: int, default_runner: Sequence[str], idle_runner: Sequence[str]
) -> list[Job]:
    """Return up to `limit` shards for each runner. No shard is empty."""
    needs.require_shared_runners(selection.whole)
    idle = needs.never_starting(selection.whole)
    by_runner = shards.by_runner(selection.whole)
    jobs: list[Job] = []
    for runner, count in _shard_counts(by_runner, limit, idle).items():
        labels = default_runner if runner == NO_RUNNER else split_labels(runner)
        placed = shards.split(by_runner[runner], count, selection.criteria.timings)
        for shard in sorted(set(placed.values())):
            cells = [cell for cell in by_runner[runner] if placed[cell.id] == shard]
            # A runner's cells are often skipped because it is offline, so do not wait for it.
            runs_on = idle_runner if all(cell.id in idle for cell in cells) else labels
            asked_for = [cell for cell in cells if cell.id not in selection.only_needed]
            decisive = any(_is_decisive(cell, is_idle=cell.id in idle) for cell in asked_for)
            number = len(jobs) + 1
            jobs.append(Job(number, runner, f"{shard}/{count}", runs_on, len(cells), decisive))
    return jobs


def split_labels(runner: str) -> list[str]:
    return [label.strip() for label in runner.split(",")]


def _shard_counts(
    by_runner: Mapping[str, Sequence[Cell]], limit: int, idle: set[str]
) -> dict[str, int]:
    if len(by_runner) > MAX_JOBS:
        raise UsageError(
            f"the cells name {len(by_runner)} runners, and a plan has at most {MAX_JOBS} jobs",
            "split them between workflows with select or tag",
        )
    counts = {}
    for runner, cells in by_runner.items():
        starting = [g for g in needs.groups(cells) if not all(cell.id in idle for cell in g)]
        counts[runner] = max(1, min(limit, len(starting)))
    for _ in range(sum(counts.values()) - MAX_JOBS):
        counts[max(counts, key=counts.__getitem__)] -= 1
    return counts


def _is_decisive(cell: Cell, *, is_idle: bool) -> bool:
    quarantine = cell.settings.quarantine
    excused = quarantine and quarantine.holds_on(utc_day(time.time()))
    waits_in_vain = is_idle and not cell.never_starts
    return cell.settings.skip is None and not excused and not waits_in_vain


def cells_to_push(project: Project, cells: Iterable[Cell]) -> list[Cell]:
    """List those for which a prepare job builds. Without any, a pipeline has no such job."""
    if project.config.registry is None:
        return []
    return [cell for cell in cells if has_image_snapshots(cell.settings) and not cell.never_starts]


def describe(selection: Selection, jobs: Sequence[Job]) -> str:
    if not jobs:
        return f"nothing to run: {selection.empty_because}"
    return f"{counted(len(selection.whole), 'cell')} in {counted(len(jobs), 'job')}"


def digest_of_ids(selection: Selection) -> str:
    """Tells whether another job has selected the same cells."""
    return digest(sorted(cell.id for cell in selection.whole))[:12]


def write_plan_record(project: Project, selection: Selection, output: Path) -> None:
    """Write a finished record with no results. Merged with it, a lost shard is never green."""
    now = time.time()
    plan = Plan.of(replace(selection, cells=()), new_run_id(now), now, find_origin(project.root))
    hidden = HostEnvironment(project.cells.values(), selection.whole).hidden
    store = RunStore(project.state)
    RecordWriter(store, plan, hidden, output).finish(interrupted=False)
    # It ran nothing, so it must not become this project's latest run.
    store.remove(plan.run_id)

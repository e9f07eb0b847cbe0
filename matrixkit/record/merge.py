"""Several records as one: the shards of a run, or the runs that came before it."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from matrixkit.model.errors import UsageError
from matrixkit.model.result import Attempt, Part, Result
from matrixkit.model.text import one_line
from matrixkit.record.case_history import with_test_trends
from matrixkit.record.format import CELLS_FOLDER, END_FILE, FORMAT, RECORD_PARTS, End, Plan
from matrixkit.record.record import Record, read_plan, read_record
from matrixkit.record.uncommitted import read_source
from matrixkit.source.record_files import PLAN_FILE

# Downloads of CI artifacts add a folder or two above each record.
_MAX_DEPTH = 4


def record_folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yield the records at or below a folder, even damaged ones. One never hides another."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    has_results = depth > 0 and any((folder / CELLS_FOLDER).glob("*/result.json"))
    is_record = has_results or (folder / PLAN_FILE).exists() or (folder / END_FILE).exists()
    if is_record:
        yield folder
    if depth < _MAX_DEPTH:
        for child in sorted(filter(Path.is_dir, folder.iterdir())):
            # What a cell left among its artifacts is no record of this run, and a link may loop.
            is_part = is_record and child.name in RECORD_PARTS
            if not is_part and not folder.resolve().is_relative_to(child.resolve()):
                yield from record_folders(child, depth + 1)


def read_shards(folders: Sequence[Path]) -> Record:
    """Merge shards into one record. A lost shard is missing, and another run's is refused."""
    damaged = [folder for folder in folders if read_plan(folder) is None]
    whole = [folder for folder in folders if folder not in damaged] or damaged
    records = list({r.plan.run_id: r for r in map(read_record, whole)}.values())
    if len(records) == 1 and not damaged:
        return for_runner(records[0], None)
    records.sort(key=lambda record: record.plan.started)
    _require_one_run(records)
    top = Path(os.path.commonpath([record.folder for record in records]))
    first = records[0]
    # Each as it ran: a host variable in its settings may differ from machine to machine.
    as_run = {cell.id: cell for record in records for cell in record.plan.own_cells}
    cells = tuple(as_run.get(cell.id, cell) for cell in first.plan.cells)
    empty_because = None if cells else first.plan.empty_because
    plan = replace(
        first.plan, cells=cells, runner=None, shard=None, part=None, empty_because=empty_because
    )
    results = {
        cell_id: _with_path_prefix(result, record.folder.relative_to(top).as_posix())
        for record in records
        for cell_id, result in record.results.items()
    }
    if any(record.is_live for record in records):
        unfinished = {k: v for record in records for k, v in record.unfinished.items()}
        return Record(top, plan, cells, results, None, is_live=True, unfinished=unfinished)
    parts = tuple(record.folder for record in records)
    return Record(top, plan, cells, results, _merged_end(records, damaged), parts=parts)


def for_runner(record: Record, runner: str | None) -> Record:
    """Limit the verdict to that runner's cells. With None, it covers every runner's."""
    cells = tuple(cell for cell in record.plan.cells if runner in (None, cell.runner))
    return dataclasses.replace(record, cells=cells)


def read_history(folders: Sequence[Path], before: Record) -> Record | None:
    """Merge any number of runs: each cell's latest result, with the others as its past.

    `before` is no part of it. If that run is among the records, neither is what came after it,
    which may leave none.
    """
    readable = list(filter(read_plan, folders)) or folders
    records = {r.plan.run_id: r for r in map(read_record, readable)}
    own = {before.plan.run_id, *(r.run_id for r in before.results.values() if r.run_id)}
    ordered = _earlier(list(records.values()), own)
    if not ordered:
        return None
    results: dict[str, Result] = {}
    for record in ordered:
        for cell_id, result in record.results.items():
            # `ci history` carries a result over into a later run that gave none.
            if result.run_id in own:
                continue
            known = results[cell_id].history if cell_id in results else ()
            past = {each.run_id: each for each in (*result.past, *known) if each.run_id not in own}
            # One record's own order is right even where its machines' clocks were not.
            names = sorted(past) if known else list(past)
            merged = replace(result, past=tuple(past[name] for name in names))
            results[cell_id] = with_test_trends(merged, record.file) if known else merged
    last = ordered[-1]
    cells = tuple({cell.id: cell for record in ordered for cell in record.cells}.values())
    return Record(last.folder, last.plan, cells, results, last.end)


def _earlier(records: Sequence[Record], run_ids: Container[str]) -> list[Record]:
    """Return the records from before these runs, oldest first. One-offs count only if alone."""
    end = min((r.plan.run_id for r in records if r.plan.run_id in run_ids), default=None)
    runs = [r for r in records if not r.plan.is_one_off] or records
    before = [r for r in runs if end is None or r.plan.run_id < end]
    return sorted(before, key=lambda r: r.plan.run_id)


def _require_one_run(records: Sequence[Record]) -> None:
    owners: dict[str, Record] = {}
    counts: dict[str | None, int] = {}
    working = [record for record in records if record.plan.own_cells]
    for record in records:
        plan = record.plan
        if difference := _difference(records[0].plan, plan):
            raise _not_one_run(records[0], record, difference)
        if plan.own_cells and plan.origin.edits != working[0].plan.origin.edits:
            raise _not_one_run(working[0], record, "their uncommitted edits differ")
        if plan.shard and counts.setdefault(plan.runner, plan.shard[1]) != plan.shard[1]:
            split = f"they are split into {counts[plan.runner]} and into {plan.shard[1]}"
            raise _not_one_run(records[0], record, split)
        for cell in plan.own_cells:
            # Taking either answer could hide the other's failure.
            if owners.setdefault(cell.id, record) is not record:
                raise _not_one_run(owners[cell.id], record, f"both were to run {cell.id}")
    # Compare the stored sources too, since a plan knows only the edits that git sees.
    by_edits = {}
    for record in working:
        if (source := read_source(record.folder)) and source.edits:
            by_edits[source.edits] = record
    if len(by_edits) > 1:
        first, second, *_ = by_edits.values()
        raise _not_one_run(first, second, "their uncommitted edits differ")


def _difference(a: Plan, b: Plan) -> str | None:
    if a.origin.commit != b.origin.commit:
        commits = (f"{plan.origin.commit or 'none':.12}" for plan in (a, b))
        return f"they are of different commits ({' and '.join(commits)})"
    if a.fingerprint != b.fingerprint:
        for include in a.includes:
            if include.command and include not in b.includes:
                command = one_line(include.command, 70)
                return f"they have different plans, and `{command}` printed a different config"
        return "they have different plans: the selection or the settings differ"
    if a.arguments != b.arguments:
        return "they were given different arguments after --"
    if a.origin.pipeline != b.origin.pipeline:
        return f"they are from different CI runs ({a.origin.pipeline} and {b.origin.pipeline})"
    return None


def _not_one_run(a: Record, b: Record, why: str) -> UsageError:
    return UsageError(
        f"{a.folder} and {b.folder} are not shards of one run: {why}",
        "give only the shards of one run; to compare two runs, use --against",
    )


def _with_path_prefix(result: Result, prefix: str) -> Result:
    def under(path: str | None) -> str | None:
        return path and posixpath.normpath(posixpath.join(prefix, path))

    def of_part(part: Part) -> Part:
        return replace(part, log=under(part.log))

    def of_attempt(attempt: Attempt) -> Attempt:
        return replace(
            attempt,
            log=under(attempt.log),
            artifacts=under(attempt.artifacts),
            packages=under(attempt.packages),
            curves=under(attempt.curves),
            steps=tuple(map(of_part, attempt.steps)),
            services=tuple(map(of_part, attempt.services)),
            teardown=attempt.teardown and of_part(attempt.teardown),
            tests=attempt.tests and replace(attempt.tests, file=under(attempt.tests.file)),
        )

    attempts = tuple(map(of_attempt, result.attempts))
    return replace(result, attempts=attempts, setup_log=under(result.setup_log))


def _merged_end(records: Sequence[Record], damaged: Sequence[Path]) -> End:
    ends = [record.end for record in records if record.end]
    faults = [f"the plan of {folder.name} is absent or cut short" for folder in damaged]
    faults += [f"{r.folder.name} was killed or cut short" for r in records if r.end is None]
    faults += [end.fault for end in ends if end.fault]
    notes = [note for end in ends for note in end.notes]
    sources = [read_source(record.folder) for record in records]
    if len({source.digest for source in sources if source}) > 1:
        notes.append(
            "the shards' sources differ in files that git does not track, or that one lacks"
        )
    idle = [end.idle_device_seconds for end in ends if end.idle_device_seconds is not None]
    return End(
        format=FORMAT,
        finished=max((end.finished for end in ends), default=records[-1].plan.started),
        interrupted=any(end.interrupted for end in ends),
        notes=tuple(dict.fromkeys(notes)),
        fault="; ".join(faults) or None,
        idle_device_seconds=round(sum(idle), 3) if idle else None,
    )

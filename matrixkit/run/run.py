"""One invocation, from its plan to its finished record."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from matrixkit.agent.masking import Secrets
from matrixkit.executors import downloads
from matrixkit.executors.running import file_errors
from matrixkit.model.change import Change
from matrixkit.model.errors import MatrixkitError, StoppedError, UsageError, suggest
from matrixkit.model.events import CellFinished, CellStage, Emit, Event
from matrixkit.model.result import Outcome, Result
from matrixkit.model.settings import Settings
from matrixkit.plan.needs import ids_with_needs
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.patching import EarlierSources
from matrixkit.prepare.recipe import Recipes
from matrixkit.prepare.runtimes import Placement
from matrixkit.record.device_time import device_seconds
from matrixkit.record.format import Plan
from matrixkit.record.history import History
from matrixkit.record.origin import find_origin, in_ci
from matrixkit.record.record import Record
from matrixkit.record.store import RunStore
from matrixkit.record.uncommitted import store_source
from matrixkit.record.writer import RecordWriter
from matrixkit.run.clean import Retention
from matrixkit.run.cleanups import (
    CLEANUP_SECONDS,
    Cleanups,
    start_closing_machines,
    start_removing_jobs,
    warn_unless_done,
    warning_if_left,
)
from matrixkit.run.context import RunContext
from matrixkit.run.forecast import Forecast
from matrixkit.run.options import Replay, RunOptions
from matrixkit.run.outputs import RunOutputs
from matrixkit.run.progress import keeping_progress
from matrixkit.run.scheduler import Scheduler
from matrixkit.run.state import STOP_SECONDS
from matrixkit.run.workers import in_worker, report_crash, until_stopped
from matrixkit.source.revision import Tree

_NOT_STORED = "the record does not hold the uncommitted changes"
_STORING_DELAY_SECONDS = 1.0
# After a signal. With `STOP_SECONDS`, these keep the ending within 7 s.
_GRACE_SECONDS = 4.0
_LEAST_CLEANUP_SECONDS = 0.8


class Run:
    """Call `execute` for some or all of the cells, as often as needed, and then `finish`."""

    def __init__(
        self, project: ProjectContext, selection: Selection, options: RunOptions, emit: Emit
    ) -> None:
        self._started_at = time.monotonic()
        self._cells = selection.cells
        self._criteria = selection.criteria
        self._cancel = threading.Event()
        self._interrupted = threading.Event()
        self._interrupted_at = 0.0
        self._abort_reason: str | None = None
        self._store = options.store or RunStore(project.state)
        self._placements: dict[str, Placement] = {}
        self._scheduler: Scheduler | None = None
        self._storing: list[Future[None]] = []
        self._may_store = threading.Event()
        _check_caches(project, options.clear_caches)
        host_environment = HostEnvironment(project.cells, selection.whole)
        self._history = History(self._store)
        run_id = self._store.next_id(options.output, after=self._history.run_ids())
        plan = _plan(project, selection, options.replay, run_id)
        self._record = RecordWriter(self._store, plan, host_environment.hidden, options.output)
        self._record.notes += selection.notes
        self._emit = keeping_progress(self._record, emit)
        outputs = RunOutputs(self._store, run_id)
        try:
            self._context = RunContext(
                project,
                options,
                host_environment,
                self._record,
                outputs,
                self._notice,
                self._cancel,
            )
        except Exception:
            self._record.discard()
            raise

    @property
    def results(self) -> dict[str, Result]:
        return self._record.results

    @property
    def id(self) -> str:
        return self._record.plan.run_id

    @property
    def folder(self) -> Path:
        return self._record.folder

    @property
    def secrets(self) -> Secrets:
        return self._record.hidden

    def note(self, text: str) -> None:
        self._context.tasks.note(text)

    @property
    def was_interrupted(self) -> bool:
        return self._interrupted.is_set()

    def interrupt(self) -> None:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self._interrupted.set()
        self._cancel.set()

    def abort(self, reason: str) -> None:
        """Stop the run, from any thread, and keep its record from being green."""
        self._abort_reason = self._record.fault = reason
        if self._scheduler:
            self._scheduler.stop_reason = reason
        self._cancel.set()

    def execute(self, ids: Sequence[str]) -> None:
        """Run the cells, and what they need. After a UsageError, nothing has run or ever will."""
        if not ids:
            return
        ids = self._with_needs(ids)
        try:
            self._scheduler = self._scheduler or until_stopped(
                self._make_scheduler, self._cancel, _GRACE_SECONDS
            )
        except StoppedError:
            return
        except UsageError:
            self._record.discard()
            self._close_machines()
            raise
        except MatrixkitError as error:
            self._end_all(ids, Outcome.of_error(error))
            return
        if self._abort_reason:
            return
        try:
            self._scheduler.run([self._placements[each] for each in ids])
        except Exception as error:
            self._stop_after_crash(error, self._scheduler)
            raise
        if len(self.results) == len(self._cells):
            # Here, while progress is still being shown.
            with self._context.tasks.chore("store the uncommitted changes in the record"):
                self._await_storing()

    def _notice(self, event: Event) -> None:
        if isinstance(event, CellStage | CellFinished):
            self._may_store.set()
        self._emit(event)

    def _with_needs(self, ids: Sequence[str]) -> list[str]:
        pending = {cell.id: cell for cell in self._cells if cell.id not in self.results}
        return ids_with_needs(ids, pending)

    def _stop_after_crash(self, crash: Exception, scheduler: Scheduler) -> None:
        """Let the workers clean up, even if the scheduler is too broken to hear from them."""
        report_crash(crash)
        self._cancel.set()
        try:
            scheduler.run([])
        except Exception as error:
            report_crash(error)
            self._context.workers.join(STOP_SECONDS)

    def finish(self) -> Record:
        try:
            record = self._finish_record()
        finally:
            self._close_machines()
        assert record.end
        # For the summary: warnings about pruning and closing come after the record is stored.
        notes = tuple(map(self.secrets.mask_text, self._record.notes))
        return dataclasses.replace(record, end=replace(record.end, notes=notes))

    def add_culprit(self, cell_id: str, culprit: Change | None, reason: str) -> None:
        """Add to a result, also after `finish`."""
        self._record.add(replace(self.results[cell_id], culprit=culprit, culprit_reason=reason))

    def _finish_record(self) -> Record:
        context = self._context
        self._end_all([cell.id for cell in self._cells], Outcome.cancelled(self._why_not_started()))
        self._await_cleanups(start_removing_jobs(context))
        self._await_storing()
        self._record.idle_device_seconds = self._idle_device_seconds()
        record = self._record.finish(interrupted=self.was_interrupted)
        context.outputs.close(keep=not record.plan.is_one_off and not context.options.store)
        self._store.touch(record.plan.run_id)
        if not record.plan.is_one_off:
            self._store.remove_starts_before(record.plan.run_id, context.options.output)
        # Read again, as other runs of this project may have ended meanwhile.
        self._history = History(self._store, record)
        self._history.save()
        if not self.was_interrupted:
            with suppress(StoppedError):
                until_stopped(self._prune, self._interrupted, 0)
        return record

    def _idle_device_seconds(self) -> float | None:
        """A cluster's devices serve others meanwhile, and a TPU VM is there for only a part."""
        leasing = [
            each
            for each in self._placements.values()
            if each.resources.choices
            and not self._context.backends[each.settings.backend].on_demand
        ]
        pools = {(each.machine_name, each.resources.choices) for each in leasing}
        devices = {(machine, device.resource) for machine, choices in pools for device in choices}
        if not devices:
            return None
        offered = len(devices) * (time.monotonic() - self._started_at)
        used = device_seconds(self.results[each.cell.id] for each in leasing)
        return round(max(0.0, offered - used), 3)

    def _why_not_started(self) -> str:
        if self._abort_reason:
            return self._abort_reason
        if not self._cancel.is_set():
            return "the run ended before it started"
        return self._scheduler.stop_reason if self._scheduler else "the run was interrupted"

    def _make_scheduler(self) -> Scheduler:
        context = self._context
        if context.options.replay:
            for text in context.options.replay.notes:
                self.note(text)
            with file_errors():
                for cell_id, output in context.options.replay.outputs.items():
                    context.outputs.adopt(cell_id, output)
        for warning in context.project.warnings:
            self.note(f"warning: {warning}")
        self._clean_host_slots()
        strict = context.options.require_hardware or in_ci()
        self._placements = context.place(self._cells, strict=strict)
        starting = [each for each in self._placements.values() if each.outcome is None]
        for placement in starting:
            context.host_environment.require_secrets(placement.cell.id, placement.settings)
        self._freeze_sources(starting)
        for caveat in sorted({text for p in starting for text in p.settings.caveats}):
            context.tasks.note(caveat)
        earlier = EarlierSources(context.project.state / "sources", len(starting))
        recipes = Recipes(context.sources, context.host_environment, earlier)
        forecast = Forecast(context.project.root, self._history, self._criteria)
        return Scheduler(context, recipes, forecast, starting)

    def _freeze_sources(self, starting: Sequence[Placement]) -> None:
        """Copy each source that a cell needs, and begin to store the uncommitted changes."""
        context = self._context
        if not context.options.replay and context.project.source:
            # Before the copying that one of them may be about.
            for warning in context.project.source.warnings:
                self.note(warning)
        with file_errors():
            for placement in starting:
                self._freeze_source(placement.settings)
        self._storing.append(in_worker(partial(self._store_source, context.sources.own)))
        if any(context.sources.commit(placement.settings) is None for placement in starting):
            for path in context.sources.own.files.empty_folders:
                self.note(
                    f"warning: the submodule {path} is empty; run 'git submodule update --init'"
                )

    def _freeze_source(self, settings: Settings) -> None:
        context = self._context
        # A repository's address may hold a password.
        revision = settings.ref or ("another repository" if settings.repo else None)
        wanted = "git's history" if settings.git else revision
        with context.tasks.chore(f"fetch {wanted}") if wanted else nullcontext():
            context.sources.files(settings)

    def _clean_host_slots(self) -> None:
        """Remove what the host cells of killed runs wrote, whichever cells this run has."""
        # A project without host cells does not pay for importing their executor.
        if not (self._context.project.state / "host").is_dir():
            return
        executor = self._context.backends.local.executor(containers=False)
        if removed := executor.clean("dead_runs"):
            self.note(f"removed what killed runs left: {', '.join(removed)}")

    def _store_source(self, tree: Tree) -> None:
        # It reads every file, which would slow down the threads that start the first container.
        self._may_store.wait(_STORING_DELAY_SECONDS)
        try:
            store_source(self._record.folder, tree, self._record.hidden)
        except OSError as error:
            self.note(f"{_NOT_STORED}: {error.strerror}")
        except MatrixkitError as error:
            self.note(f"{_NOT_STORED}: {error.problem}")

    def _await_storing(self) -> None:
        """Wait for as long as it takes, as a record without its source cannot be repeated."""
        while wait(self._storing, 0.1).not_done:
            if self.was_interrupted:
                self.note(f"{_NOT_STORED}: the run was interrupted while they were being stored")
                return

    def _end_all(self, ids: Sequence[str], outcome: Outcome) -> None:
        for cell_id in ids:
            if cell_id not in self.results:
                result = self._record.add(Result(id=cell_id, outcome=outcome))
                self._context.emit(CellFinished(result))

    def _prune(self) -> None:
        project = self._context.project
        if project.keep is None or self._context.options.store:
            return
        last_passes = self._history.last_passes(cell.id for cell in project.cells)
        retention = Retention(project.keep, last_passes, self._history)
        with warning_if_left("old runs", self.note):
            retention.prune_runs(self._store, spare=[self._record.plan.run_id])
        for machine_state in self._context.machine_states.values():
            machine = machine_state.machine
            for executor in machine_state.bases.opened:
                with warning_if_left(f"old snapshots on {machine.name}", self.note):
                    retention.prune_snapshots(executor, machine)

    def _close_machines(self) -> None:
        self._await_cleanups(start_closing_machines(self._context))

    def _await_cleanups(self, cleanups: Cleanups) -> None:
        """Wait a short time for them."""
        seconds = CLEANUP_SECONDS
        if self.was_interrupted:
            # What the cells have left of their time to stop can go to deleting a rented machine.
            left = self._interrupted_at + _GRACE_SECONDS - time.monotonic()
            seconds = max(_LEAST_CLEANUP_SECONDS, left)
        wait([*cleanups, *self._storing], seconds)
        warn_unless_done(cleanups, self.note)


def _plan(
    project: ProjectContext, selection: Selection, replay: Replay | None, run_id: str
) -> Plan:
    origin = find_origin(project.root)
    if replay:
        origin = replace(origin, commit=replay.tree.commit)
    plan = Plan.of(selection, run_id, time.time(), origin)
    replay_of = replay.of_run if replay else None
    return replace(plan, pools=dict(project.pools), replay_of=replay_of, registry=project.registry)


def _check_caches(project: ProjectContext, names: Sequence[str]) -> None:
    if not names:
        return
    known = {name for c in project.cells for each in c.variants for name in each.caches}
    for name in names:
        if name not in known and name != downloads.NAME:
            raise UsageError(
                f"--clear-cache: no cell has a cache {name!r}",
                suggest(name, {*known, downloads.NAME}),
            )

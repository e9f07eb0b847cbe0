"""`matrixkit prepare`: the part of a run that comes before any cell starts."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from matrixkit.executors.running import file_errors
from matrixkit.model.errors import ExitCode, MatrixkitError, StoppedError, UsageError
from matrixkit.model.events import Emit
from matrixkit.model.result import Outcome
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.record.format import Plan
from matrixkit.record.origin import find_origin
from matrixkit.record.writer import RecordWriter
from matrixkit.run import state
from matrixkit.run.attempt import outcome_of
from matrixkit.run.cleanups import (
    CLEANUP_SECONDS,
    start_closing_machines,
    start_removing_jobs,
    warn_unless_done,
)
from matrixkit.run.context import MachineState, RunContext
from matrixkit.run.options import RunOptions
from matrixkit.run.outputs import RunOutputs
from matrixkit.run.prepare_plan import PreparePlanner, Target
from matrixkit.run.snapshot_builds import Preparation, SnapshotBuilds
from matrixkit.run.workers import until_stopped

_CLEANUP_SECONDS_IF_STOPPED = 1.0


@dataclass(frozen=True)
class Prepared:
    """How far some cells with one snapshot have got."""

    cell_ids: Sequence[str]
    # What is left for their run to do, and why.
    remark: str = ""
    is_built: bool = False
    # Where it was pushed to.
    reference: str | None = None
    failure: Outcome | None = None
    status: ExitCode = ExitCode.GREEN
    log: Path | None = None


class Preparer:
    """Its record, which holds the logs, is in `options.store`, apart from the project's runs."""

    def __init__(
        self,
        project: ProjectContext,
        selection: Selection,
        options: RunOptions,
        emit: Emit,
        cancel: threading.Event,
    ) -> None:
        store = options.store
        assert store
        self._cells = selection.cells
        host_environment = HostEnvironment(project.cells, selection.whole)
        plan = Plan.of(selection, store.next_id(None), time.time(), find_origin(project.root))
        self.record = RecordWriter(store, plan, host_environment.hidden, None)
        outputs = RunOutputs(store, plan.run_id)
        self._context = RunContext(
            project, options, host_environment, self.record, outputs, emit, cancel
        )
        self.note = self._context.tasks.note
        self._builds: dict[MachineState, SnapshotBuilds] = {}
        # By the work that they share.
        self._groups: dict[Hashable, list[Target]] = defaultdict(list)
        self._ended: dict[Hashable, Prepared] = {}

    def prepare(self, *, fetches_models: bool) -> list[Prepared]:
        """Returns nothing if it is stopped."""
        context = self._context
        try:
            with suppress(StoppedError):
                planning = partial(self._plan, fetches_models=fetches_models)
                for target in until_stopped(planning, context.cancel, state.STOP_SECONDS):
                    self._add(target)
                self._work()
        finally:
            self._close()
        if context.cancel.is_set():
            return []
        return [each for work in self._groups for each in self._outcomes(work)]

    def _plan(self, *, fetches_models: bool) -> list[Target]:
        context = self._context
        for warning in context.project.warnings:
            self.note(f"warning: {warning}")
        for warning in context.project.source.warnings if context.project.source else ():
            self.note(warning)
        with file_errors():
            _ = context.sources.own
            return PreparePlanner(context, fetches_models=fetches_models).targets(self._cells)

    def _add(self, target: Target) -> None:
        work: Hashable
        if target.error:
            work = target.cell_id
            self._end(work, target.error)
        elif target.recipe:
            work = preparation = self._builds_on(target.machine_state).preparation(target.recipe)
            preparation.waiting[target.cell_id] = 0.0
        else:
            work = target.settings.models
            if work not in self._groups:
                machine = target.machine_state.machine
                fetch = partial(self._context.models.fetch, target.settings, machine)
                self._start(work, fetch, lambda _: Prepared(()))
        self._groups[work].append(target)

    def _builds_on(self, machine_state: MachineState) -> SnapshotBuilds:
        if machine_state not in self._builds:
            self._builds[machine_state] = self._context.snapshot_builds(
                machine_state,
                lacks_only_a_slot=lambda _: False,
                on_prepared=self._built,
                on_failed=self._failed,
            )
        return self._builds[machine_state]

    def _work(self) -> None:
        context = self._context
        while len(self._ended) < len(self._groups) and not context.cancel.is_set():
            for machine_state, builds in self._builds.items():
                with file_errors():
                    builds.advance()
                    # For the steps that take devices. It also tells other runs what is pinned.
                    machine_state.queue.grant()
            context.workers.handle_messages()
        context.workers.join(state.STOP_SECONDS)

    def _built(self, preparation: Preparation) -> None:
        preparation.waiting.clear()
        if not self._context.options.pushes:
            self._ended[preparation] = Prepared((), is_built=True)
            return
        prepared, limit = preparation.slots[0], preparation.recipe.settings.setup_timeout
        push = partial(prepared.executor.push, prepared.snapshot, self._context.tasks.start, limit)
        self._start(preparation, push, lambda found: Prepared((), is_built=True, reference=found))

    def _failed(self, preparation: Preparation, error: BaseException) -> None:
        preparation.waiting.clear()
        self._end(preparation, error)

    def _start(
        self, work: Hashable, function: Callable[[], Any], describe: Callable[[Any], Prepared]
    ) -> None:
        def ended(future: Future[Any]) -> None:
            if error := future.exception():
                self._end(work, error)
            else:
                self._ended[work] = describe(future.result())

        self._context.workers.start(function, ended)

    def _end(self, work: Hashable, error: BaseException) -> None:
        outcome = outcome_of(error)
        status = ExitCode.FAILED if outcome.status.is_failure else ExitCode.NO_VERDICT
        if isinstance(error, UsageError):
            status = ExitCode.USAGE
        log = self.record.file(error.log) if isinstance(error, MatrixkitError) else None
        self._ended[work] = Prepared((), failure=outcome, status=status, log=log)

    def _outcomes(self, work: Hashable) -> list[Prepared]:
        ids: dict[str, list[str]] = defaultdict(list)
        for target in self._groups[work]:
            ids[target.remark].append(target.cell_id)
        return [replace(self._ended[work], cell_ids=ids[each], remark=each) for each in ids]

    def _close(self) -> None:
        context = self._context
        is_stopped = context.cancel.is_set()
        seconds = _CLEANUP_SECONDS_IF_STOPPED if is_stopped else CLEANUP_SECONDS
        for start in (start_removing_jobs, start_closing_machines):
            cleanups = start(context)
            wait(cleanups, seconds)
            warn_unless_done(cleanups, self.note)
        self.record.finish(interrupted=is_stopped)

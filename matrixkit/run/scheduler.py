"""The one owner of a run's state. It turns what happens into events, and performs the actions.

`state.transition` decides what becomes of each cell. Workers do whatever blocks.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import time
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from matrixkit.backends.protocol import AllocationRequest
from matrixkit.backends.resources import Allocation
from matrixkit.executors.running import file_fault
from matrixkit.judge.quarantine import under_quarantine
from matrixkit.model.errors import MatrixkitError, PreemptedError
from matrixkit.model.events import CellFinished, CellFinishing, CellRetrying, CellWaiting, WaitEnded
from matrixkit.model.result import Attempt, Outcome, Result, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import some, utc_day
from matrixkit.prepare.recipe import Recipes
from matrixkit.prepare.runtimes import Placement
from matrixkit.prepare.shared_limits import recipes_by_cell
from matrixkit.prepare.tasks import jitter
from matrixkit.record.case_history import with_flaky_tests, with_test_trends
from matrixkit.record.format import scrubbed
from matrixkit.run import state
from matrixkit.run.attempt import AttemptRunner, outcome_of
from matrixkit.run.context import MachineState, RunContext
from matrixkit.run.device_queue import QueuedJob
from matrixkit.run.forecast import Forecast
from matrixkit.run.needs import NeedsTracker
from matrixkit.run.packing import in_order
from matrixkit.run.scheduled_cell import ScheduledCell
from matrixkit.run.simulation import Capacity
from matrixkit.run.snapshot_builds import Preparation, SnapshotBuilds
from matrixkit.run.staging import Staging
from matrixkit.run.state import CellRun, State

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self, context: RunContext, recipes: Recipes, forecast: Forecast, cells: Sequence[Placement]
    ) -> None:
        """`cells` are all that the run may start, in however many calls of `run`."""
        self._context = context
        self._recipes = recipes_by_cell(recipes, cells)
        self._forecast = forecast
        self._limit = context.options.max_parallel or context.project.max_parallel
        self._builds: dict[MachineState, SnapshotBuilds] = {}
        # Every cell that is not DONE.
        self._cells: dict[str, ScheduledCell] = {}
        # The cells that have a worker, which are those that count toward the limit.
        self._working: set[ScheduledCell] = set()
        # A heap of deadlines, each with a cell's id.
        self._timers: list[tuple[float, str]] = []
        self._arrivals = itertools.count()
        # What becomes of the cells that depend on each unhealthy part of a machine.
        self._unhealthy: dict[tuple[str, Hashable], Outcome] = {}
        self._cancelled_at: float | None = None
        self.stop_reason = "the run was interrupted"
        self._needs = NeedsTracker(context.record.results)
        self._staging = Staging(context, self._staged)
        # Results that the cells which need them, and their own back ends, have yet to hear of.
        self._ended: deque[tuple[Result, ScheduledCell | None]] = deque()
        for each in cells:
            if not each.cell.needs:
                context.backends[each.settings.backend].expect(each.settings)

    def run(self, cells: Sequence[Placement]) -> None:
        """Returns when each of the cells has a result."""
        workers = self._context.workers
        self._cancelled_at = None
        self._admit(cells)
        self._settle_needs()
        self._notice_cancel()
        while self._cells or self._waits_for_stopped_builds():
            self._fire_timers()
            if not self._context.cancel.is_set():
                self._advance_machines()
            workers.handle_messages()
            self._settle_needs()
            self._notice_cancel()
        self._settle_needs()
        # So that other runs see the last releases.
        for machine_state in self._builds:
            machine_state.queue.grant()

    def _admit(self, placements: Sequence[Placement]) -> None:
        expected = {each.cell.id: self._forecast.seconds(each) for each in placements}
        capacity = Capacity.of(self._context.backends, self._limit)
        likely_failures = self._forecast.likely_failures(placements)
        # In an earlier call, some of what these cells need may have ended.
        needed = {need for each in placements for need in each.cell.needs}
        self._ended += [(r, None) for r in self._context.record.results.values() if r.id in needed]
        for placement, weight in in_order(placements, expected, capacity, likely_failures):
            cell_id, settings = placement.cell.id, placement.settings
            if placement.outcome:
                runtime = None if placement.cell.never_starts else settings.runtime_name
                result = Result(id=cell_id, outcome=placement.outcome, runtime=runtime)
                self._ended.append((self._report(settings, result), None))
                continue
            run, actions = self._begin(placement)
            machine_state = self._context.machine_state(settings)
            preparation = self._preparation(placement, machine_state)
            rank = (-weight, next(self._arrivals))
            cell = ScheduledCell(
                placement, run, machine_state, preparation, expected[cell_id], rank
            )
            self._cells[cell_id] = cell
            if placement.cell.needs:
                self._wait_for_needs(cell)
            self._perform(cell, actions)
            self._check_health(cell)

    def _begin(self, placement: Placement) -> state.Step:
        cell, settings = placement.cell, placement.settings
        run = CellRun(
            settings.retries,
            settings.infra_retries,
            has_inputs=bool(cell.needs),
            waits_for_needs=not self._context.cell_ids.isdisjoint(cell.needs),
            is_needed=cell.id in self._context.needed,
        )
        rents_machine = self._context.backends[settings.backend].on_demand
        takes_devices = any(step.devices for step in settings.setup)
        return state.begin(run, prepares_early=not rents_machine and not takes_devices)

    def _wait_for_needs(self, cell: ScheduledCell) -> None:
        context, placement = self._context, cell.placement
        cell.is_expected = False
        # A repro may have the outputs of its needs, in place of those cells.
        needs = [each for each in placement.cell.needs if each in context.cell_ids]
        if not needs:
            self._expect(cell)
            return
        quarantine = placement.settings.quarantine
        today = utc_day(context.record.plan.started)
        is_quarantined = quarantine is not None and quarantine.holds_on(today)
        self._needs.add(placement.cell, needs, is_quarantined=is_quarantined)
        if pending := [each for each in needs if each not in context.record.results]:
            context.emit(CellWaiting(cell.id, f"for {some(pending, 3)}"))

    def _expect(self, cell: ScheduledCell) -> None:
        settings = cell.placement.settings
        self._context.backends[settings.backend].expect(settings)
        cell.is_expected = True

    def _settle_needs(self) -> None:
        while self._ended:
            result, ended = self._ended.popleft()
            for cell_id, outcome in self._needs.settle(result):
                if not (cell := self._cells.get(cell_id)):
                    continue
                if outcome:
                    self._send(cell, state.CannotStart(outcome))
                else:
                    self._context.emit(WaitEnded(cell_id))
                    self._expect(cell)
                    self._send(cell, state.NeedsPassed())
            # Only now, so that a rented machine stays for the cells that were waiting for this one.
            if ended and ended.is_expected:
                settings = ended.placement.settings
                self._context.backends[settings.backend].finished(settings)

    def _preparation(self, placement: Placement, machine_state: MachineState) -> Preparation:
        if machine_state not in self._builds:
            self._builds[machine_state] = self._context.snapshot_builds(
                machine_state,
                lacks_only_a_slot=self._lacks_only_a_slot,
                on_prepared=self._prepared,
                on_failed=self._preparation_failed,
            )
        return self._builds[machine_state].preparation(self._recipes[placement.cell.id])

    def _advance_machines(self) -> None:
        for machine_state, builds in list(self._builds.items()):
            try:
                builds.advance()
                if not self._staging.is_about_to_end:
                    machine_state.queue.grant()
            except OSError as error:
                for cell in list(self._cells.values()):
                    if cell.machine_state is machine_state:
                        self._cannot_start(cell, file_fault(error))

    def _has_room(self, cell: ScheduledCell) -> bool:
        """Whether the run's own limits let the cell start now."""
        machine_state = cell.machine_state
        if self._context.cancel.is_set():
            return False
        is_resting = time.monotonic() < machine_state.engine_rests_until
        if is_resting and cell.placement.settings.in_container:
            return False
        if self._limit is not None:
            return len(self._working) < self._limit
        if cell.placement.resources.choices:
            return True
        there = [each for each in self._working if each.machine_state is machine_state]
        without_devices = sum(not each.placement.resources.choices for each in there)
        return without_devices < machine_state.machine.max_jobs

    def _lacks_only_a_slot(self, preparation: Preparation) -> bool:
        first = self._cells[next(iter(preparation.waiting))]
        has_devices = first.machine_state.queue.leaves_room_for(first.placement.resources)
        return has_devices and self._has_room(first)

    def _waits_for_stopped_builds(self) -> bool:
        """Whether set-up steps still have time to end, after the run was cancelled."""
        if self._cancelled_at is None or not self._context.workers.active:
            return False
        return time.monotonic() < self._cancelled_at + state.STOP_SECONDS

    # What happens, as events.

    def _send(self, cell: ScheduledCell, event: state.Event) -> None:
        before = cell.run.state
        cell.run, actions = state.transition(cell.run, event, time.monotonic())
        _log.debug("%s: %s, %s -> %s", cell.id, type(event).__name__, before, cell.run.state)
        self._perform(cell, actions)

    def _notice_cancel(self) -> None:
        if self._cancelled_at is not None or not self._context.cancel.is_set():
            return
        self._cancelled_at = time.monotonic()
        event = state.Cancelled(Outcome.cancelled(self.stop_reason))
        for cell in list(self._cells.values()):
            self._send(cell, event)

    def _fire_timers(self) -> None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            _, cell_id = heapq.heappop(self._timers)
            if cell_id in self._cells:
                self._send(self._cells[cell_id], state.TimerDue())

    def _prepared(self, preparation: Preparation) -> None:
        for cell_id in list(preparation.waiting):
            self._send(self._cells[cell_id], state.Prepared())

    def _preparation_failed(self, preparation: Preparation, error: BaseException) -> None:
        self._notice_cancel()
        for cell in list(self._cells.values()):
            if cell.preparation is preparation:
                self._cannot_start(cell, error)

    def _staged(self, cell: ScheduledCell, error: BaseException | None) -> None:
        self._notice_cancel()
        if error is None:
            self._send(cell, state.Staged())
        elif cell.run.state is State.STAGING:
            self._cannot_start(cell, error)

    def _cannot_start(self, cell: ScheduledCell, error: BaseException) -> None:
        if cell.run.state not in state.WAITING:
            return
        if isinstance(error, PreemptedError):
            replacement = self._context.machine_state(cell.placement.settings)
            if replacement is not cell.machine_state:
                self._send(cell, state.MachineReplaced())
                return
        setup_log = error.log if isinstance(error, MatrixkitError) else None
        self._send(cell, state.CannotStart(outcome_of(error), setup_log))

    def _allocated(self, cell: ScheduledCell, allocation: Allocation) -> None:
        prepared = cell.preparation.reserve_slot()
        if prepared is None:
            # Another run in this checkout took the slot a moment ago.
            cell.machine_state.queue.release(cell.id)
            self._enqueue(cell)
            return
        cell.runner = AttemptRunner(
            self._context,
            cell.machine_state.machine,
            cell.placement,
            cell.preparation,
            prepared,
            allocation,
            number=len(cell.run.attempts) + 1,
            is_final=len(cell.run.failures) >= cell.run.retries,
        )
        self._send(cell, state.Allocated(cell.runner.unjudged()))

    def _judged(self, cell: ScheduledCell, attempt: Attempt) -> None:
        assert cell.runner
        # On the host, the next cell would wait for the slot in any case.
        frees_nothing = cell.runner.prepared.slot.exclusive or not cell.placement.resources.names
        self._send(cell, state.Judged(attempt, may_release_early=not frees_nothing))

    def _closed(self, cell: ScheduledCell, future: Future[Attempt]) -> None:
        runner = cell.runner
        assert runner
        runner.prepared.executor.release(runner.prepared.slot)
        self._working.discard(cell)
        # The attempt may have seen the cancellation first.
        self._notice_cancel()
        attempt = future.result()
        self._send(cell, state.Closed(attempt, jitter()))
        part = "daemon" if runner.lost_engine else _unhealthy_part(attempt)
        if part and cell.run.state is State.DONE:
            reason = f"stopped by the {attempt.outcome.cause} error of {cell.id}"
            self._unhealthy.setdefault((part, cell.dependencies()[part]), Outcome.cancelled(reason))
            for other in list(self._cells.values()):
                self._check_health(other)
        elif part == "daemon" and cell.run.deadline:
            cell.machine_state.engine_rests_until = cell.run.deadline

    def _check_health(self, cell: ScheduledCell) -> None:
        if not self._unhealthy:
            return
        for dependency in cell.dependencies().items():
            if dependency in self._unhealthy:
                self._send(cell, state.Unhealthy(self._unhealthy[dependency]))
                return

    # What the state machine asks for.

    def _perform(self, cell: ScheduledCell, actions: list[state.Action]) -> None:
        context = self._context
        for action in actions:
            match action:
                case state.Prepare():
                    self._prepare(cell)
                case state.Stage():
                    self._staging.start(cell)
                case state.Enqueue():
                    self._enqueue(cell)
                case state.Withdraw():
                    cell.preparation.waiting.pop(cell.id, None)
                    cell.machine_state.queue.withdraw(cell.id)
                case state.Start():
                    self._start(cell)
                case state.Release(processes_are_gone):
                    assert cell.runner
                    orphans = [] if processes_are_gone else cell.runner.orphans
                    cell.machine_state.queue.release(cell.id, orphans)
                case state.SetTimer(deadline):
                    heapq.heappush(self._timers, (deadline, cell.id))
                case state.AnnounceFinishing():
                    context.emit(CellFinishing(cell.id))
                case state.AnnounceRetry(attempt):
                    context.emit(CellRetrying(cell.id, scrubbed(attempt, context.record.hidden)))
                case state.Finish(outcome, setup_log):
                    del self._cells[cell.id]
                    if cell.run.waits_for_needs:
                        context.emit(WaitEnded(cell.id))
                    result = self._report(cell.placement.settings, cell.result(outcome, setup_log))
                    self._ended.append((result, cell))

    def _prepare(self, cell: ScheduledCell) -> None:
        machine_state = self._context.machine_state(cell.placement.settings)
        if machine_state is not cell.machine_state:
            cell.machine_state = machine_state
            cell.preparation = self._preparation(cell.placement, machine_state)
        cell.preparation.waiting[cell.id] = cell.seconds or 0.0
        if cell.preparation.slots:
            self._send(cell, state.Prepared())

    def _enqueue(self, cell: ScheduledCell) -> None:
        settings, resources = cell.placement.settings, cell.placement.resources
        cell.preparation.waiting[cell.id] = cell.seconds or 0.0
        request = AllocationRequest(
            cell.id,
            resources,
            group=(cell.preparation, resources, settings.busy_timeout),
            seconds=cell.seconds,
            busy_timeout=settings.busy_timeout,
            in_container=settings.in_container,
            overtakes=cell.run.has_inputs,
        )
        job = QueuedJob(
            request,
            cell.rank,
            can_start=lambda: self._has_room(cell) and cell.preparation.has_free_slot(),
            start=partial(self._allocated, cell),
            refuse=partial(self._cannot_start, cell),
        )
        cell.machine_state.queue.add(job)

    def _start(self, cell: ScheduledCell) -> None:
        workers = self._context.workers

        def on_judged(attempt: Attempt) -> None:
            workers.post(partial(self._judged, cell, attempt))

        assert cell.runner
        self._working.add(cell)
        workers.start(partial(cell.runner.run, on_judged), partial(self._closed, cell))

    def _report(self, settings: Settings, result: Result) -> Result:
        context = self._context
        plan = context.record.plan
        result = under_quarantine(result, settings.quarantine, plan.started)
        result = replace(result, machine=result.machine or plan.origin.machine, run_id=plan.run_id)
        result = replace(result, stamp=plan.stamp)
        result = with_flaky_tests(result, context.record.file)
        if not plan.is_one_off:
            result = with_test_trends(self._forecast.history.with_past(result), context.record.file)
        result = context.record.add(result)
        context.emit(CellFinished(result))
        if context.options.fail_fast and result.is_red and not context.cancel.is_set():
            self.stop_reason = f"stopped by -x after {result.id}"
            context.cancel.set()
        return result


def _unhealthy_part(attempt: Attempt) -> str | None:
    """Name the part of the machine that would end other cells as it ended this attempt."""
    outcome = attempt.outcome
    if outcome.cause == "device" and outcome.status is Status.ERROR and not outcome.transient:
        # Also when the engine could not attach them, and nothing ran.
        return "device" if attempt.devices else None
    if outcome.sick:
        return "preflight" if outcome.cause == "preflight" else "device"
    return None

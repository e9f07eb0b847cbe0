"""The one owner of a run's state. Workers do what blocks, and send back what happened."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from matrixkit.backends.lock_folder import lock_folder_fault
from matrixkit.backends.protocol import Queueing
from matrixkit.backends.resources import Allocation
from matrixkit.executors import strays
from matrixkit.executors.running import file_fault
from matrixkit.judge.quarantine import under_quarantine
from matrixkit.model.errors import MachineError, MatrixkitError, PreemptedError
from matrixkit.model.events import CellFinished, CellFinishing, CellRetrying
from matrixkit.model.result import Attempt, Outcome, Result, Status
from matrixkit.prepare.builder import Seat
from matrixkit.prepare.recipe import Recipes
from matrixkit.prepare.runtimes import Placement
from matrixkit.record.history import History
from matrixkit.run.attempt import AttemptRunner, outcome_of
from matrixkit.run.context import RunContext
from matrixkit.run.device_queue import Claim
from matrixkit.run.machine_state import MachineState
from matrixkit.run.packing import in_order
from matrixkit.run.progress import Progress
from matrixkit.run.snapshot_builds import Preparation, SnapshotBuilds

# With the last look for containers and the summary, this keeps an ending within 7 s.
_WIND_DOWN_SECONDS = 4.8
# Most cells are cleared away sooner than this, and then end before the next one starts.
_FINISHING_SECONDS = 0.1


class Scheduler:
    def __init__(self, context: RunContext, recipes: Recipes, history: History) -> None:
        self._context = context
        self._recipes = recipes
        self._history = history
        self._limit = context.options.max_parallel or context.project.max_parallel
        self._supplies: dict[MachineState, SnapshotBuilds] = {}
        self._waiting: dict[str, Progress] = {}
        self._running: dict[str, Progress] = {}
        self._pausing: dict[Progress, float] = {}
        # When each cell that has passed, and is being cleared away, gives up its lease.
        self._finishing: dict[Progress, float] = {}
        # Why cells that depend on a sick part of the machine are not started.
        self._sick: dict[tuple[str, Hashable], str] = {}
        self.stop_reason = "the run was interrupted"

    def run(self, cells: Sequence[Placement]) -> None:
        """Returns when each of the cells has a result."""
        context = self._context
        self._admit(cells)
        while (self._waiting or self._running) and not context.cancel.is_set():
            self._advance()
            context.workers.handle_mail()
        if context.cancel.is_set():
            self._wind_down()
        for station in self._supplies:
            with suppress(OSError):
                station.leases.publish()

    def _admit(self, cells: Sequence[Placement]) -> None:
        expected = {
            p.cell.id: self._history.seconds(p.cell.id, p.settings.runtime_name) for p in cells
        }
        for placement, weight in in_order(cells, expected, self._limit):
            if placement.outcome:
                runtime = None if placement.cell.never_starts else placement.settings.runtime_name
                self._report(
                    placement,
                    Result(id=placement.cell.id, outcome=placement.outcome, runtime=runtime),
                )
                continue
            station = self._context.station(placement.settings)
            preparation = self._preparation(placement, station)
            self._wait(
                Progress(placement, station, preparation, expected[placement.cell.id], weight)
            )

    def _preparation(self, placement: Placement, station: MachineState) -> Preparation:
        recipe = self._recipes.of(placement.cell, placement.settings, placement.resources.count)
        return self._supply(station).preparation(recipe)

    def _supply(self, station: MachineState) -> SnapshotBuilds:
        if station not in self._supplies:
            self._supplies[station] = SnapshotBuilds(
                station.bases,
                self._context.models,
                station.builder,
                self._context.sources.own.files,
                self._context.workers,
                could_start=self._lacks_only_a_seat,
                failed=self._preparation_failed,
            )
        return self._supplies[station]

    def _advance(self) -> None:
        for progress, until in list(self._pausing.items()):
            if time.monotonic() >= until:
                del self._pausing[progress]
                self._move_if_gone(progress)
                self._wait(progress)
        for progress, until in list(self._finishing.items()):
            if time.monotonic() >= until:
                del self._finishing[progress]
                progress.station.leases.release(progress.id)
                self._context.emit(CellFinishing(progress.id))
        for station, supply in list(self._supplies.items()):
            try:
                supply.advance()
            except OSError as error:
                station.waitlist.give_up(file_fault(error))
            try:
                station.waitlist.grant()
            except OSError as error:
                station.waitlist.give_up(lock_folder_fault(error))
            except MachineError as error:
                station.waitlist.give_up(error)
            station.withholding.advance()

    def _wait(self, progress: Progress) -> None:
        self._waiting[progress.id] = progress
        if reason := self._sickness(progress):
            self._finish(progress, Outcome.cancelled(reason))
            return
        placement = progress.placement
        progress.preparation.waiting[progress.id] = progress.seconds or 0.0
        progress.claim = Claim(
            name=progress.id,
            resources=placement.resources,
            line=(progress.preparation, placement.resources, placement.settings.busy_timeout),
            can_start=lambda: self._has_room(progress) and progress.preparation.has_seat(),
            start=partial(self._start, progress),
            give_up=partial(self._cannot_start, progress),
            weight=progress.weight,
            seconds=progress.seconds,
            busy_timeout=placement.settings.busy_timeout,
            in_container=placement.settings.in_container,
        )
        progress.station.waitlist.add(progress.claim)

    def _has_room(self, progress: Progress) -> bool:
        if self._context.cancel.is_set():
            return False
        station = progress.station
        if (
            progress.placement.settings.in_container
            and time.monotonic() < station.engine_rests_until
        ):
            return False
        if self._limit is not None:
            return len(self._running) < self._limit
        there = (each for each in self._running.values() if each.station is station)
        on_cpus = sum(not each.placement.resources.choices for each in there)
        return bool(progress.placement.resources.choices) or on_cpus < station.machine.cpus

    def _lacks_only_a_seat(self, preparation: Preparation) -> bool:
        first = self._waiting[next(iter(preparation.waiting))]
        return self._has_room(first) and first.station.waitlist.is_worth_queueing(
            first.placement.resources
        )

    def _start(self, progress: Progress, held: Allocation) -> None:
        context = self._context
        if (seat := progress.preparation.take_seat()) is None:
            # Another run in this checkout took the slot a moment ago.
            progress.station.leases.release(progress.id)
            self._wait(progress)
            return
        self._leave_queue(progress)
        self._running[progress.id] = progress
        progress.snapshot = seat.snapshot.id
        runner = AttemptRunner(
            machine=progress.station.machine,
            host_environment=context.host_environment,
            record=context.record,
            cancel=context.cancel,
            placement=progress.placement,
            number=len(progress.attempts) + 1,
            seat=seat,
            preparation=progress.preparation,
            held=held,
            options=context.options,
            is_final=progress.failures >= progress.placement.settings.retries,
            emit=context.emit,
            judged=lambda so_far: context.workers.post(
                partial(self._judged, progress, seat, so_far)
            ),
        )
        progress.under_way = runner.begun()
        left: list[strays.Stray] = []
        work = partial(_noting_strays, runner.start(), left)
        context.workers.start(work, partial(self._attempt_ended, progress, seat, left))

    def _judged(self, progress: Progress, seat: Seat, attempt: Attempt) -> None:
        """After a pass, artifacts and a large container can take minutes, which need no device."""
        progress.under_way = attempt
        # On the host, the next cell would wait for the slot in any case.
        is_ours = seat.site.shared and not isinstance(progress.station.machine, Queueing)
        if attempt.outcome.status.is_pass and is_ours and progress.placement.resources.names:
            self._finishing[progress] = time.monotonic() + _FINISHING_SECONDS

    def _attempt_ended(
        self, progress: Progress, seat: Seat, left: list[strays.Stray], future: Future[Attempt]
    ) -> None:
        seat.site.release()
        self._finishing.pop(progress, None)
        if progress.under_way and progress.under_way.outcome.status.is_pass:
            # It was seen to end, whatever became of its container's files.
            left = []
        progress.station.withholding.release(progress.id, progress.placement.resources, left)
        if self._running.pop(progress.id, None) is None:
            return
        progress.attempts.append(attempt := future.result())
        outcome = attempt.outcome
        pause = progress.pause_before_retry()
        if outcome.status is Status.CANCELLED:
            self._finish(progress, Outcome.cancelled(self.stop_reason))
        elif outcome.status is Status.ERROR and (reason := self._sickness(progress)):
            self._finish(progress, Outcome.cancelled(reason))
        elif pause is not None and not self._context.cancel.is_set():
            self._context.emit(CellRetrying(progress.id, attempt))
            self._waiting[progress.id] = progress
            self._pausing[progress] = time.monotonic() + pause
            if outcome.cause == "daemon":
                progress.station.engine_rests_until = self._pausing[progress]
        else:
            self._finish(progress, outcome)
            if progress.found_a_sick_machine():
                self._stop_dependents(progress, outcome)

    def _sickness(self, progress: Progress) -> str | None:
        if not self._sick:
            return None
        return next(filter(None, map(self._sick.get, progress.dependencies().items())), None)

    def _stop_dependents(self, progress: Progress, outcome: Outcome) -> None:
        shared = progress.dependencies()
        part = outcome.cause if outcome.cause in shared else "device"
        self._sick[part, shared[part]] = f"stopped by the {outcome.cause} error of {progress.id}"
        for other in list(self._waiting.values()):
            if reason := self._sickness(other):
                self._finish(other, Outcome.cancelled(reason))

    def _preparation_failed(self, preparation: Preparation, error: BaseException) -> None:
        for progress in list(self._waiting.values()):
            if progress.preparation is preparation:
                self._cannot_start(progress, error)

    def _cannot_start(self, progress: Progress, error: BaseException) -> None:
        self._leave_queue(progress)
        if isinstance(error, PreemptedError) and self._move_if_gone(progress):
            self._wait(progress)
            return
        outcome = outcome_of(error)
        if outcome.status is Status.CANCELLED:
            outcome = Outcome.cancelled(self.stop_reason)
        self._finish(progress, outcome, error.log if isinstance(error, MatrixkitError) else None)

    def _move_if_gone(self, progress: Progress) -> bool:
        """Whether its machine has been replaced. Set-up starts again on the new one."""
        station = self._context.station(progress.placement.settings)
        if station is progress.station:
            return False
        progress.station = station
        progress.preparation = self._preparation(progress.placement, station)
        return True

    def _wind_down(self) -> None:
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        stopped = Outcome.cancelled(self.stop_reason)
        for progress in list(self._waiting.values()):
            self._finish(progress, stopped)
        while self._context.workers.active and time.monotonic() < deadline:
            self._context.workers.handle_mail()
        # Their leases are not released, so other runs give their work time to end.
        for progress in self._running.values():
            self._report(progress.placement, progress.abandon(stopped))
        self._running.clear()

    def _leave_queue(self, progress: Progress) -> None:
        self._waiting.pop(progress.id, None)
        self._pausing.pop(progress, None)
        progress.preparation.waiting.pop(progress.id, None)
        if progress.claim:
            progress.station.waitlist.remove(progress.claim)
            progress.claim = None

    def _finish(self, progress: Progress, outcome: Outcome, log: str | None = None) -> None:
        self._leave_queue(progress)
        self._report(progress.placement, progress.result(outcome, log))

    def _report(self, placement: Placement, result: Result) -> None:
        context = self._context
        plan = context.record.plan
        result = under_quarantine(result, placement.settings.quarantine, plan.started)
        result = replace(result, machine=result.machine or plan.origin.machine, run_id=plan.run_id)
        result = result if plan.replay_of else self._history.with_past(result)
        context.emit(CellFinished(context.record.add(result)))
        context.backends.finished(result.id)
        if context.options.fail_fast and result.is_red and not context.cancel.is_set():
            self.stop_reason = f"stopped by -x after {result.id}"
            context.cancel.set()


def _noting_strays(work: Callable[[], Attempt], left: list[strays.Stray]) -> Attempt:
    with strays.collected_in(left):
        return work()

"""Following a job that has steps, services or a teardown, and keeping each one's time limit."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matrixkit.agent.log import START, Log, Position
from matrixkit.agent.supervise import GRACE_SECONDS, Limits, Process, Stop
from matrixkit.agent.threads import parallel_map
from matrixkit.agent.timing import BLOCKING_BYTES
from matrixkit.executors.interrupt import Drivers
from matrixkit.executors.marks import Mark, MarkReader
from matrixkit.executors.monitor import JobMonitor, WorkerRun
from matrixkit.executors.multi_node.process import WorkerEnd
from matrixkit.executors.protocol import Exit
from matrixkit.model.sequence import ScriptPart

# For each call to the job's machine, and for a script to be gone once it was killed.
_ANSWER_SECONDS = 10.0
# What the driver and the supervisor may need apart from the scripts.
_OVERHEAD_SECONDS = 120.0
# When one worker has failed, the others get this long to print what they saw.
_OTHER_WORKERS_SECONDS = 2.0


@dataclass(kw_only=True)
class ScriptRun(WorkerRun):
    """One worker's run of one script. Workers do not wait for each other between scripts."""

    # When it began: by the monitor's clock, by the stopwatch, and by the worker's own clock.
    began: float
    elapsed_before: float
    own_clock: float | None
    # When it must be gone, once it has been told to end.
    deadline: float | None = None
    # Where its output ends. That is after `end` if it was told to end.
    output_end: Position | None = None


@dataclass
class PartRun:
    """What is known of one script, over all workers."""

    part: ScriptPart
    # By the monitor's clock. None if it never began.
    began: float | None = None
    ended: float | None = None
    seconds: float = 0.0
    start: Position = START
    end: Position = START
    # The first that is not 0, and its worker.
    exit_code: int | None = None
    worker: int = 0
    # When a step first failed by itself, by the monitor's clock.
    failed_at: float | None = None
    # The limit that it went over.
    stop: Stop | None = None
    limits: Limits = field(default_factory=Limits)
    # Where the log stood when it had to be ended.
    stopped_at: Position | None = None
    # Whether it was ended for the failure of a service or another worker.
    was_cut_short: bool = False
    # By worker: those that have begun it, and those that have not ended it yet.
    workers: dict[int, ScriptRun] = field(default_factory=dict)
    running: dict[int, ScriptRun] = field(default_factory=dict)


class SequenceMonitor(JobMonitor):
    def __init__(
        self,
        process: Process,
        log: Log,
        limits: Limits,
        cancel: threading.Event,
        device_state: Callable[[], str],
        parts: Sequence[ScriptPart],
        token: str,
        *,
        on_begin: Callable[[ScriptPart], None],
        on_step_output: Callable[[PartRun, ScriptRun], None],
    ) -> None:
        """Both callbacks are called on the pump's thread.

        `on_begin` hears once of each script, services too, when the first worker begins it.
        `on_step_output` hears of each worker's start and end of a named step or the teardown,
        once its place in the log is known.
        """
        super().__init__(process, log, limits, cancel, device_state)
        self.runs = {part.key: PartRun(part) for part in parts}
        # The services that exited before the steps were over, in that order.
        self.lost_services: list[PartRun] = []
        self._marks = [MarkReader(token) for _ in self.workers]
        self._on_begin = on_begin
        self._on_step_output = on_step_output
        self._drivers = [Drivers(each) for each in self.workers]
        self._lock = threading.RLock()
        self._first: Mark | None = None
        # The workers that have reached each of the driver's own marks.
        self._reached: dict[str, set[int]] = {"script": set(), "sequence": set()}
        self._services_deadline: float | None = None

    def has_reached(self, key: str) -> bool:
        """Whether all workers got to the end of the `script`, or of the whole `sequence`."""
        return len(self._reached[key]) == len(self.workers)

    def has_begun_everywhere(self, run: PartRun) -> bool:
        return len(run.workers) == len(self.workers)

    def of_kind(self, *kinds: str) -> list[PartRun]:
        return [run for run in self.runs.values() if run.part.kind in kinds]

    def script_output(self, worker: int) -> list[tuple[int, int]]:
        """There is a range for each step, and none for the teardown."""
        with self._lock:
            runs = [run.workers[worker] for run in self.of_kind("step") if worker in run.workers]
            now = self.logs[worker].position
            return [(each.start.printed, (each.output_end or now).printed) for each in runs]

    # The output, on the pump's thread.

    def write(self, data: bytes) -> None:
        worker = self.writer
        for piece in self._marks[worker].split(data):
            if isinstance(piece, Mark):
                with self._lock:
                    self._note(worker, piece)
            elif piece:
                self.logs[worker].write(piece)

    def flush(self) -> None:
        for log, marks in zip(self.logs, self._marks, strict=True):
            log.write(marks.flush())
        super().flush()
        with self._lock:
            for run in self.runs.values():
                for own in run.running.values():
                    self._close(run, own)

    def _note(self, worker: int, mark: Mark) -> None:
        self._first = self._first or mark
        if mark.key in self._reached:
            self._reached[mark.key].add(worker)
        elif run := self.runs.get(mark.key):
            is_in_log = run.part.kind in ("step", "teardown")
            if is_in_log:
                self.logs[worker].flush()
            if not mark.is_end:
                self._begin(run, worker, mark)
            elif worker in run.running:
                self._end(run, run.running.pop(worker), mark)
            if is_in_log and run.part.name:
                self._on_step_output(run, run.workers[worker])

    def _begin(self, run: PartRun, worker: int, mark: Mark) -> None:
        part, log, now = run.part, self.logs[worker], self.limits.clock()
        if run.began is None:
            self._on_begin(part)
        start = self.log.position
        if part.kind in ("step", "teardown") and part.name:
            title = f"step {part.name}" if part.kind == "step" else part.name
            log.note(f"--- {title} ---")
        if run.began is None:
            # Among several workers, its part of the job's log begins with the worker's heading.
            run.began, run.start = now, start if self.has_several_workers else log.position
        run.workers[worker] = run.running[worker] = ScriptRun(
            worker=worker,
            log=log,
            start=log.position,
            began=now,
            elapsed_before=self.stopwatch.elapsed,
            own_clock=mark.clock,
        )

    def _end(self, run: PartRun, own: ScriptRun, mark: Mark) -> None:
        own.was_stopped = own.was_stopped or self.has_stopped_others
        if own.deadline is None and not own.was_stopped:
            own.exit, own.ended_at = Exit(mark.exit_code), time.monotonic()
        self._close(run, own)
        if run.part.kind == "service":
            is_lost = own.worker not in self._reached["script"] and not own.was_stopped
            if is_lost and run.exit_code is None:
                run.exit_code, run.worker = mark.exit_code, own.worker
                self.lost_services.append(run)
        elif not run.exit_code:
            run.exit_code, run.worker = mark.exit_code, own.worker
        if own.own_clock is not None and mark.clock is not None:
            run.seconds = mark.clock - own.own_clock
            self._check_own_clock(run, mark.clock)
        if run.part.kind == "step" and mark.exit_code and not own.was_stopped:
            run.failed_at = run.failed_at or run.ended

    def _close(self, run: PartRun, own: ScriptRun) -> None:
        assert run.began is not None
        own.output_end = own.log.position
        own.end = own.end or own.output_end
        run.ended, run.end = self.limits.clock(), self.log.position
        run.seconds = run.ended - run.began

    def _check_own_clock(self, run: PartRun, clock: float) -> None:
        """Find a step that went over a limit and ended, as it can while matrixkit is suspended."""
        assert self._first
        # With much output it may have waited for us, which does not count.
        is_fair = self.stopwatch.job_clock_is_fair and run.end.stored < BLOCKING_BYTES
        if run.part.kind != "step" or run.stop or run.was_cut_short or not is_fair:
            return
        has_one_clock = not self.has_several_workers and self._first.clock is not None
        whole = clock - (self._first.clock or 0) if has_one_clock else 0
        for limit, seconds in ((run.part.timeout, run.seconds), (self.limits.total, whole)):
            if limit is not None and seconds > limit and not run.stop:
                run.stop, run.limits = Stop.TIMEOUT, Limits(limit)

    # The limits, on the supervising thread.

    def check_limits(self) -> Stop | None:
        if self._first is None:
            return super().check_limits()
        with self._lock:
            runs = self.of_kind("ready", "step", "teardown")
            running = [(run, list(run.running.values())) for run in runs if run.running]
        if not running:
            return self._check_between_scripts()
        for run, on_workers in running:
            now = self.limits.clock()
            if any(own.deadline and now > own.deadline for own in on_workers if not own.output_end):
                # It is out of reach, so the whole job has to end.
                return run.stop or Stop.TIMEOUT
            if untold := [own for own in on_workers if own.deadline is None]:
                self._check_script(run, untold)
        return None

    def overran(self, seconds: float, longest_silence: float) -> Stop | None:
        """The job's whole time includes its teardown, so each step is checked as it ends."""
        return None

    def _is_expected_end(self, worker: int, end: WorkerEnd) -> bool:
        """After a failed step the others are ended step by step, so that their teardown runs."""
        return isinstance(end.how, Exit) and worker in self._reached["sequence"]

    def _check_between_scripts(self) -> Stop | None:
        if self.has_reached("sequence") and any(run.running for run in self.of_kind("service")):
            if self._services_deadline is None:
                self.within(GRACE_SECONDS + _ANSWER_SECONDS, self._stop_services)
                self._services_deadline = self.limits.clock() + _ANSWER_SECONDS
            elif self.has_several_workers and self.limits.clock() > self._services_deadline:
                # They are out of reach, and the drivers of several workers would wait for ever.
                return Stop.TIMEOUT
        if self.limits.total is None:
            return None
        extra = _OVERHEAD_SECONDS + sum(run.seconds for run in self.of_kind("teardown"))
        is_overdue = self.stopwatch.elapsed > self.limits.total + extra
        return super().check_limits() if is_overdue else None

    def _check_script(self, run: PartRun, on_workers: list[ScriptRun]) -> None:
        if run.part.kind != "teardown" and self._is_lost():
            self._cut_short(run, on_workers, skip_steps=True)
        elif self._has_failed_elsewhere(run):
            self._cut_short(run, on_workers, skip_steps=False)
        elif self.stopwatch.is_catching_up:
            return
        elif self._is_over_its_timeout(run, on_workers):
            run.stop, run.limits = Stop.TIMEOUT, Limits(run.part.timeout)
            self._interrupt(run, on_workers, run.stop, skip_steps=not run.part.keep_going)
        elif run.part.kind != "teardown":
            # A service writes to its own log, so there is no output while it starts.
            silence = self.stopwatch.silence if run.part.kind == "step" else 0
            if stop := self.limits.exceeded(self.stopwatch.elapsed, silence):
                run.stop, run.limits = stop, self.limits
                self._interrupt(run, on_workers, stop, skip_steps=True)
            elif run.part.kind == "step" and (stop := self.check_output()):
                run.stop, run.limits = stop, self.limits
                goes_on = stop is Stop.CRASH and run.part.keep_going
                self._interrupt(run, on_workers, stop, skip_steps=not goes_on)

    def _is_lost(self) -> bool:
        """Whether the cell has failed in a way that makes its running script pointless."""
        if self.lost_services or any(run.stop for run in self.of_kind("ready")):
            return True
        needed = (run for run in self.of_kind("step") if not run.part.keep_going)
        return any(map(self._has_failed_elsewhere, needed))

    def _has_failed_elsewhere(self, run: PartRun) -> bool:
        """Whether a step has failed on some worker, and the others' grace is over."""
        if run.failed_at is None:
            return False
        return self.limits.clock() > run.failed_at + _OTHER_WORKERS_SECONDS

    def _is_over_its_timeout(self, run: PartRun, on_workers: list[ScriptRun]) -> bool:
        if run.part.timeout is None:
            return False
        if run.part.kind == "ready":
            service = self.runs[f"service-{run.part.number}"]
            on_workers = [service.workers[own.worker] for own in on_workers]
        first = min(on_workers, key=lambda own: own.began)
        # The stopwatch may add a suspension that was over before this script began.
        seconds = min(
            self.stopwatch.elapsed - first.elapsed_before, self.limits.clock() - first.began
        )
        return seconds > run.part.timeout

    def _cut_short(self, run: PartRun, on_workers: list[ScriptRun], *, skip_steps: bool) -> None:
        with self._lock:
            run.was_cut_short = True
            for own in on_workers:
                own.was_stopped = own.exit is None
        self._interrupt(run, on_workers, None, skip_steps=skip_steps)

    def _interrupt(
        self, run: PartRun, on_workers: list[ScriptRun], stop: Stop | None, *, skip_steps: bool
    ) -> None:
        """End the script on those workers alone: the others may be in their teardown."""
        with self._lock:
            run.stopped_at = run.stopped_at or self.log.position
            for own in on_workers:
                own.end, own.deadline = own.end or own.log.position, math.inf
        drivers = {own.worker: self._drivers[own.worker] for own in on_workers}
        pids: dict[int, list[int]] = {worker: [] for worker in drivers}

        def pause(worker: int) -> None:
            drivers[worker].pause()
            # It may have ended by itself meanwhile, and the next script is not to blame.
            if worker in run.running:
                pids[worker] = drivers[worker].foreground()

        def end(worker: int) -> None:
            drivers[worker].end(pids[worker])
            drivers[worker].resume(skip_steps=skip_steps)

        self.within(_ANSWER_SECONDS, lambda: parallel_map(drivers, pause))
        are_in_reach = all(each.pids for each in drivers.values())
        if stop:
            of_script = [pid for own in pids.values() for pid in own]
            self.diagnose(stop, may_abort=of_script if are_in_reach else None)
        self.within(GRACE_SECONDS + _ANSWER_SECONDS, lambda: parallel_map(drivers, end))
        for own in on_workers:
            wait = _ANSWER_SECONDS if drivers[own.worker].pids else 0
            own.deadline = self.limits.clock() + wait

    def _stop_services(self) -> None:
        def stop(drivers: Drivers) -> None:
            drivers.pause()
            drivers.end(drivers.services())
            drivers.resume(skip_steps=True)

        parallel_map(self._drivers, stop)

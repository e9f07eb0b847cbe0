"""Following a job that has steps, services or a teardown, and keeping each one's time limit."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matrixkit.agent.log import START, Log, Position
from matrixkit.agent.supervise import GRACE_SECONDS, Limits, Monitor, Process, Stop
from matrixkit.agent.timing import BLOCKING_BYTES
from matrixkit.executors.interrupt import Drivers
from matrixkit.executors.marks import Mark, MarkReader
from matrixkit.model.sequence import ScriptPart

# For each call to the job's machine, and for a script to be gone once it was killed.
_ANSWER_SECONDS = 10.0
# What the driver and the supervisor may need apart from the scripts.
_OVERHEAD_SECONDS = 120.0
# When one worker has failed, the others get this long to print what they saw.
_OTHER_WORKERS_SECONDS = 2.0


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
    # The limit that it went over.
    stop: Stop | None = None
    limits: Limits = field(default_factory=Limits)
    # Where the log stood when it first failed, or had to be ended.
    stopped_at: Position | None = None
    # Whether it was ended for the failure of a service or another worker.
    was_cut_short: bool = False
    # The mark with which each worker began, until that one ends.
    running: dict[int, Mark] = field(default_factory=dict)
    # The stopwatch's time when it began.
    elapsed_before: float = 0.0


class SequenceMonitor(Monitor):
    def __init__(
        self,
        process: Process,
        log: Log,
        limits: Limits,
        cancel: threading.Event,
        device_state: Callable[[], str],
        parts: Sequence[ScriptPart],
        marks: MarkReader,
        on_step: Callable[[PartRun], None] = lambda _: None,
    ) -> None:
        """`on_step` hears when a step or the teardown begins, and when it has ended."""
        super().__init__(process, log, limits, cancel, device_state)
        self.runs = {part.key: PartRun(part) for part in parts}
        # The services that exited before the steps were over, in that order.
        self.lost_services: list[PartRun] = []
        # What the steps printed, as ranges of `log.printed`. It has none of our headings.
        self.step_output: list[tuple[int, int]] = []
        # Called as each script begins, on the pump's thread.
        self.on_begin: Callable[[ScriptPart], None] = lambda part: None
        self._marks = marks
        self._on_step = on_step
        self._drivers = Drivers(process)
        self._lock = threading.RLock()
        self._first: Mark | None = None
        self._since = log.position
        # The workers that have reached each of the driver's own marks.
        self._reached: dict[str, set[int]] = {"script": set(), "sequence": set()}
        self._has_stopped_services = False
        self._worker_failed_at: float | None = None
        # When each script that was told to end must be gone.
        self._deadlines: dict[str, float] = {}

    def has_reached(self, key: str) -> bool:
        """Whether all workers got to the end of the `script`, or of the whole `sequence`."""
        return self._first is not None and len(self._reached[key]) >= self._first.workers

    def of_kind(self, *kinds: str) -> list[PartRun]:
        return [run for run in self.runs.values() if run.part.kind in kinds]

    # The output, on the pump's thread.

    def write(self, data: bytes) -> None:
        for piece in self._marks.split(data):
            if isinstance(piece, Mark):
                with self._lock:
                    self._note(piece)
            elif piece:
                self.log.write(piece)

    def flush(self) -> None:
        self.log.write(self._marks.flush())
        with self._lock:
            self._close_range()
            for run in self.runs.values():
                if run.running:
                    self._close(run)

    def _note(self, mark: Mark) -> None:
        self._first = self._first or mark
        if mark.key in self._reached:
            self._reached[mark.key].add(mark.worker)
        elif run := self.runs.get(mark.key):
            if run.part.kind in ("step", "teardown"):
                self._close_range()
            if not mark.is_end:
                self._begin(run, mark)
            elif mark.worker in run.running:
                self._end(run, mark)
            if run.part.kind in ("step", "teardown") and run.part.name:
                self._on_step(run)

    def _close_range(self) -> None:
        self.log.flush()
        if any(run.running for run in self.of_kind("step")):
            self.step_output.append((self._since.printed, self.log.printed_size))
        self._since = self.log.position

    def _begin(self, run: PartRun, mark: Mark) -> None:
        run.running[mark.worker] = mark
        if run.began is not None:
            return
        part = run.part
        self.on_begin(part)
        if part.kind in ("step", "teardown") and part.name:
            title = f"step {part.name}" if part.kind == "step" else part.name
            self.log.note(f"--- {title} ---")
            self._since = self.log.position
        run.began, run.elapsed_before = self.limits.clock(), self.stopwatch.elapsed
        run.start = self.log.position

    def _end(self, run: PartRun, mark: Mark) -> None:
        begun = run.running.pop(mark.worker)
        self._close(run)
        if run.part.kind == "service":
            if mark.worker not in self._reached["script"] and run.exit_code is None:
                run.exit_code, run.worker = mark.exit_code, mark.worker
                self.lost_services.append(run)
        elif not run.exit_code:
            run.exit_code, run.worker = mark.exit_code, mark.worker
            if run.exit_code:
                # What the other workers print from now on is not the cause.
                run.stopped_at = run.stopped_at or run.end
        if begun.clock is not None and mark.clock is not None:
            run.seconds = mark.clock - begun.clock
            self._check_own_clock(run, mark.clock)
        if run.part.kind == "step" and mark.exit_code and not run.part.keep_going:
            self._worker_failed_at = self._worker_failed_at or run.ended

    def _close(self, run: PartRun) -> None:
        assert run.began is not None
        run.ended, run.end = self.limits.clock(), self.log.position
        run.seconds = run.ended - run.began

    def _check_own_clock(self, run: PartRun, clock: float) -> None:
        """Find a step that went over a limit and ended, as it can while matrixkit is suspended."""
        assert self._first
        # With much output it may have waited for us, which does not count.
        is_fair = self.stopwatch.job_clock_is_fair and run.end.stored < BLOCKING_BYTES
        if run.part.kind != "step" or run.stop or run.was_cut_short or not is_fair:
            return
        has_one_clock = self._first.workers == 1 and self._first.clock is not None
        whole = clock - (self._first.clock or 0) if has_one_clock else 0
        for limit, seconds in ((run.part.timeout, run.seconds), (self.limits.total, whole)):
            if limit is not None and seconds > limit and not run.stop:
                run.stop, run.limits = Stop.TIMEOUT, Limits(limit)

    # The limits, on the supervising thread.

    def check(self) -> Stop | None:
        if self._first is None:
            return super().check()
        with self._lock:
            running = [run for run in self.of_kind("ready", "step", "teardown") if run.running]
        if not running:
            return self._check_between_scripts()
        for run in running:
            if run.part.key not in self._deadlines:
                self._check_script(run)
            elif run.running and self.limits.clock() > self._deadlines[run.part.key]:
                # It is out of reach, so the whole job has to end.
                return run.stop or Stop.TIMEOUT
        return None

    def overran(self, seconds: float, longest_silence: float) -> Stop | None:
        """The job's whole time includes its teardown, so each step is checked as it ends."""
        return None

    def _check_between_scripts(self) -> Stop | None:
        if self.has_reached("sequence") and not self._has_stopped_services:
            self._has_stopped_services = True
            if any(run.running for run in self.of_kind("service")):
                self.within(GRACE_SECONDS + _ANSWER_SECONDS, self._stop_services)
        if self.limits.total is None:
            return None
        extra = _OVERHEAD_SECONDS + sum(run.seconds for run in self.of_kind("teardown"))
        return super().check() if self.stopwatch.elapsed > self.limits.total + extra else None

    def _check_script(self, run: PartRun) -> None:
        if run.part.kind != "teardown" and self._is_lost():
            run.was_cut_short = True
            self._interrupt(run, skip_steps=True)
        elif self.stopwatch.is_catching_up:
            return
        elif run.part.timeout is not None and self._time_of(run) > run.part.timeout:
            run.stop, run.limits = Stop.TIMEOUT, Limits(run.part.timeout)
            self._interrupt(run, skip_steps=not run.part.keep_going)
        elif run.part.kind != "teardown":
            # A service writes to its own log, so there is no output while it starts.
            silence = self.stopwatch.silence if run.part.kind == "step" else 0
            if stop := self.limits.exceeded(self.stopwatch.elapsed, silence):
                run.stop, run.limits = stop, self.limits
                self._interrupt(run, skip_steps=True)

    def _is_lost(self) -> bool:
        """Whether the cell has failed in a way that makes its running script pointless."""
        if self.lost_services:
            return True
        failed_at = self._worker_failed_at
        return failed_at is not None and self.limits.clock() > failed_at + _OTHER_WORKERS_SECONDS

    def _time_of(self, run: PartRun) -> float:
        if run.part.kind == "ready":
            run = self.runs[f"service-{run.part.number}"]
        assert run.began is not None
        # The stopwatch may add a suspension that was over before this script began.
        return min(self.stopwatch.elapsed - run.elapsed_before, self.limits.clock() - run.began)

    def _interrupt(self, run: PartRun, *, skip_steps: bool) -> None:
        drivers = self._drivers
        run.stopped_at = run.stopped_at or self.log.position
        pids: list[int] = []

        def pause() -> None:
            drivers.pause()
            # It may have ended by itself meanwhile, and the next script is not to blame.
            if run.running:
                pids.extend(drivers.foreground())

        def end() -> None:
            drivers.end(pids)
            drivers.resume(skip_steps=skip_steps)

        self.within(_ANSWER_SECONDS, pause)
        if run.stop:
            self.diagnose(run.stop, may_abort=pids if drivers.pids else None)
        self.within(GRACE_SECONDS + _ANSWER_SECONDS, end)
        wait = _ANSWER_SECONDS if drivers.pids else 0
        self._deadlines[run.part.key] = self.limits.clock() + wait

    def _stop_services(self) -> None:
        self._drivers.pause()
        self._drivers.end(self._drivers.services())
        self._drivers.resume(skip_steps=True)

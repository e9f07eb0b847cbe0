"""Following a job on any number of workers: a log for each, and an end for all when one fails."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from matrixkit.agent.diagnosis import DIAGNOSIS_MARK, Processes
from matrixkit.agent.log import Log, Position
from matrixkit.agent.supervise import Limits, Monitor, Process, Stop
from matrixkit.agent.timing import Stopwatch
from matrixkit.executors.multi_node.process import MultiNodeProcess, WorkerEnd
from matrixkit.executors.protocol import Exit

# The others would wait for a failed worker for ever. They get this long to print what they saw.
_STOP_OTHERS_AFTER_SECONDS = 5.0
# From a worker's failure on, no time limit is applied for this long, so that the failure decides.
_ENDING_SECONDS = 30.0


@dataclass
class WorkerRun:
    """One worker's run of a job, or of one of its scripts."""

    worker: int
    log: Log
    start: Position
    # Where its log stood when it ended, or was told to.
    end: Position | None = None
    # None if it was still running at that point.
    exit: Exit | None = None
    # By the monotonic clock.
    ended_at: float = 0.0
    # Whether it was ended because of a failure elsewhere.
    was_stopped: bool = False

    @property
    def has_failed(self) -> bool:
        return self.exit is not None and self.exit.code != 0


class JobMonitor(Monitor):
    def __init__(
        self,
        process: Process,
        log: Log,
        limits: Limits,
        cancel: threading.Event,
        device_state: Callable[[], str],
    ) -> None:
        super().__init__(process, log, limits, cancel, device_state)
        self._joint: MultiNodeProcess | None = None
        # These two are by worker. A single worker's log is the job's own.
        self.logs = [log]
        self.workers: Sequence[Processes] = [process]
        if isinstance(process, MultiNodeProcess) and len(process.workers) > 1:
            self._joint = process
            self.logs = [log.of_worker(each.worker) for each in process.workers]
            self.workers = process.workers
        self._runs = [
            WorkerRun(worker=worker, log=own, start=own.position)
            for worker, own in enumerate(self.logs)
        ]
        self.has_stopped_others = False
        # Says whether the output so far is a reason to stop.
        self.check_output: Callable[[], Stop | None] = lambda: None

    @property
    def has_several_workers(self) -> bool:
        return self._joint is not None

    @property
    def writer(self) -> int:
        """The worker whose output `write` is being given."""
        return self._joint.last_read_from if self._joint else 0

    def script_output(self, worker: int) -> list[tuple[int, int]]:
        """List what a worker's script has printed so far, as ranges of `printed` in its log."""
        own = self._runs[worker]
        return [(own.start.printed, own.log.printed_size)]

    def write(self, data: bytes) -> None:
        self.logs[self.writer].write(data)

    def flush(self) -> None:
        for log in self.logs:
            log.flush()

    def check(self) -> Stop | None:
        if self._joint and self._joint.is_at_gate:
            # A slow DNS is not the code's fault, so the job's time begins when its scripts do.
            self.stopwatch = Stopwatch(self.limits.clock)
            return None
        return None if self._is_ending_after_failure() else self.check_limits()

    def check_limits(self) -> Stop | None:
        if stop := super().check():
            return stop
        if stop := self.check_output():
            self.stopped_at = self.log.position
            self.diagnose(stop)
        return stop

    def diagnose(self, stop: Stop, may_abort: Collection[int] | None = None) -> None:
        if self.stopped_at:
            # The whole job is over its limit. A diagnosis ends some processes, and they print.
            self._close_runs()
        super().diagnose(stop, may_abort)

    def worker_runs(self) -> tuple[WorkerRun, ...]:
        """Say how each of several workers ended, once the job has."""
        self._close_runs()
        return tuple(self._runs) if self._joint else ()

    def _is_expected_end(self, worker: int, end: WorkerEnd) -> bool:
        """Whether the others can go on, although this worker has failed."""
        return False

    def _is_ending_after_failure(self) -> bool:
        """Stop the others once a failed worker's grace is over."""
        ends = self._joint.ends if self._joint else {}
        for worker, end in ends.items():
            if not end.is_failure or self._is_expected_end(worker, end):
                continue
            waited = time.monotonic() - end.at
            if waited > _STOP_OTHERS_AFTER_SECONDS and not self.has_stopped_others:
                self._stop_others(worker, ends)
            return waited < _ENDING_SECONDS
        return False

    def _stop_others(self, failed: int, ended: Collection[int]) -> None:
        self.has_stopped_others = True
        for run in self._runs:
            if run.worker not in ended:
                run.end, run.was_stopped = run.log.position, True
                run.log.note(f"{DIAGNOSIS_MARK} stopping it, as worker {failed} has failed ---")
        self.process.stop()

    def _close_runs(self) -> None:
        ends = self._joint.ends if self._joint else {}
        for run in self._runs:
            if run.end is not None:
                continue
            run.end = run.log.position
            if end := ends.get(run.worker):
                run.ended_at, run.was_stopped = end.at, end.was_stopped
                if isinstance(end.how, Exit) and not end.was_stopped:
                    run.exit = end.how

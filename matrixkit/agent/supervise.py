"""Watching one job: its output, its time limits and its end. The same for every executor."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Protocol

from matrixkit.agent.diagnosis import DIAGNOSIS_SECONDS, Processes, diagnose
from matrixkit.agent.log import Log, Position
from matrixkit.agent.timing import Stopwatch

# A job that is asked to stop gets SIGTERM, and SIGKILL this much later.
GRACE_SECONDS = 2.0
_FORCE_AFTER = GRACE_SECONDS + 1.5
_TICK = 0.05


class Process(Processes, Protocol):
    def read(self) -> bytes:
        """Wait for more output. Empty once the job has ended."""

    def stop(self) -> None:
        """Begin to end all of the job's processes. Does not wait."""

    def kill(self) -> None:
        """End it by force, and make `read` return."""


class Stop(Enum):
    """Why a job was ended from outside."""

    TIMEOUT = "timeout"
    SILENCE = "silence"
    CANCELLED = "cancelled"
    LOG_FAILED = "log failed"
    # For these two, its output shows that it cannot pass any more.
    FAILED_CHECK = "failed check"
    CRASH = "crash"


_DIAGNOSED_BECAUSE = {
    Stop.TIMEOUT: "over its time limit",
    Stop.SILENCE: "silent for too long",
    Stop.CRASH: "silent after an error",
}


@dataclass(frozen=True)
class Limits:
    total: float | None = None
    silence: float | None = None
    clock: Callable[[], float] = time.monotonic

    def exceeded(self, seconds: float, silence: float) -> Stop | None:
        if self.total is not None and seconds > self.total:
            return Stop.TIMEOUT
        if self.silence is not None and silence > self.silence:
            return Stop.SILENCE
        return None


class Monitor:
    """Takes a job's output, and says when the job must be stopped."""

    def __init__(
        self,
        process: Process,
        log: Log,
        limits: Limits,
        cancel: threading.Event,
        device_state: Callable[[], str],
    ) -> None:
        self.process = process
        self.log = log
        self.limits = limits
        self.cancel = cancel
        self.device_state = device_state
        self.stopwatch = Stopwatch(limits.clock)
        # Where the log stood when the job went over a limit.
        self.stopped_at: Position | None = None

    def write(self, data: bytes) -> None:
        self.log.write(data)

    def flush(self) -> None:
        self.log.flush()

    def check(self) -> Stop | None:
        stopwatch = self.stopwatch
        if stopwatch.is_catching_up:
            return None
        if stop := self.limits.exceeded(stopwatch.elapsed, stopwatch.silence):
            self.stopped_at = self.log.position
            self.diagnose(stop)
        return stop

    def overran(self, seconds: float, longest_silence: float) -> Stop | None:
        """Name the limit that the job went over by its own clock, once it has ended."""
        return self.limits.exceeded(seconds, longest_silence)

    def diagnose(self, stop: Stop, may_abort: Collection[int] | None = None) -> None:
        if why := _DIAGNOSED_BECAUSE.get(stop):
            work = partial(diagnose, self.process, self.log, why, self.device_state, may_abort)
            self.within(DIAGNOSIS_SECONDS, work)

    def within(self, seconds: float, work: Callable[[], object]) -> None:
        """Do work that may hang. Wait for it at most so long, and not once the job is cancelled."""
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        deadline = time.monotonic() + seconds
        while worker.is_alive() and not self.cancel.is_set() and time.monotonic() < deadline:
            worker.join(_TICK)


class _Pump(threading.Thread):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__(daemon=True)
        self._monitor = monitor
        self.received = 0

    def run(self) -> None:
        while data := self._monitor.process.read():
            self.received += len(data)
            self._monitor.write(data)
        self._monitor.flush()

    def ended_within(self, seconds: float) -> bool:
        self.join(seconds)
        return not self.is_alive()


def supervise(monitor: Monitor) -> Stop | None:
    """Copy output to the log until the job ends. Returns why it had to be stopped, if it did."""
    pump = _Pump(monitor)
    pump.start()
    while not pump.ended_within(_TICK):
        monitor.stopwatch.tick(pump.received)
        stop: Stop | None
        if monitor.cancel.is_set():
            stop = Stop.CANCELLED
        elif monitor.log.error:
            stop = Stop.LOG_FAILED
        elif (stop := monitor.check()) is None:
            continue
        monitor.process.stop()
        if not pump.ended_within(_FORCE_AFTER):
            monitor.process.kill()
            pump.ended_within(1)
        return stop
    monitor.stopwatch.tick(pump.received)
    return Stop.LOG_FAILED if monitor.log.error else None

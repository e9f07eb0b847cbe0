"""Watching one job: its output, its time limits and its end. The same for every executor."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from matrixkit.agent.log import Log
from matrixkit.agent.processes import ProcessInfo, render_tree
from matrixkit.agent.timing import Stopwatch

# A job that is asked to stop gets SIGTERM, and SIGKILL this much later.
GRACE_SECONDS = 2.0
_FORCE_AFTER = GRACE_SECONDS + 1.5
_DIAGNOSIS_SECONDS = 10.0
_TICK = 0.05
DIAGNOSIS_MARK = "--- matrixkit:"


class Process(Protocol):
    def read(self) -> bytes:
        """Wait for more output. Empty once the job has ended."""

    def stop(self) -> None:
        """Begin to end all of the job's processes. Does not wait."""

    def kill(self) -> None:
        """End it by force, and make `read` return."""

    def processes(self) -> list[ProcessInfo]: ...

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        """Send signals, named as in `STOP`, to some of `processes()`."""


class Stop(Enum):
    """Why a job was ended from outside."""

    TIMEOUT = "timeout"
    SILENCE = "silence"
    CANCELLED = "cancelled"
    LOG_FAILED = "log failed"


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


class _Pump(threading.Thread):
    def __init__(self, process: Process, log: Log) -> None:
        super().__init__(daemon=True)
        self.process, self.log = process, log
        self.received = 0

    def run(self) -> None:
        while data := self.process.read():
            self.received += len(data)
            self.log.write(data)
        self.log.flush()

    def ended_within(self, seconds: float) -> bool:
        self.join(seconds)
        return not self.is_alive()


def supervise(
    process: Process,
    log: Log,
    limits: Limits,
    cancel: threading.Event,
    device_state: Callable[[], str],
    stopwatch: Stopwatch | None = None,
) -> Stop | None:
    """Copy output to the log until the job ends. Returns why it had to be stopped, if it did."""
    stopwatch = stopwatch or Stopwatch(limits.clock)
    pump = _Pump(process, log)
    pump.start()
    while not pump.ended_within(_TICK):
        stopwatch.tick(pump.received)
        if cancel.is_set():
            stop = Stop.CANCELLED
        elif log.error:
            stop = Stop.LOG_FAILED
        elif stopwatch.is_catching_up:
            continue
        else:
            exceeded = limits.exceeded(stopwatch.elapsed, stopwatch.silence)
            if exceeded is None:
                continue
            stop = exceeded
            _diagnose_in_time(pump, stop, cancel, device_state)
        process.stop()
        if not pump.ended_within(_FORCE_AFTER):
            process.kill()
            pump.ended_within(1)
        return stop
    stopwatch.tick(pump.received)
    return Stop.LOG_FAILED if log.error else None


def _diagnose_in_time(
    pump: _Pump, stop: Stop, cancel: threading.Event, device_state: Callable[[], str]
) -> None:
    # What hangs a job, such as a wedged driver, can hang its diagnosis too.
    worker = threading.Thread(target=_diagnose, args=(pump, stop, device_state), daemon=True)
    worker.start()
    deadline = time.monotonic() + _DIAGNOSIS_SECONDS
    while worker.is_alive() and not cancel.is_set() and time.monotonic() < deadline:
        worker.join(_TICK)


def _diagnose(pump: _Pump, stop: Stop, device_state: Callable[[], str]) -> None:
    why = "silent for too long" if stop is Stop.SILENCE else "over its time limit"
    processes = pump.process.processes()
    pump.log.note(f"{DIAGNOSIS_MARK} {why}; process tree ---\n{render_tree(processes)}")
    if state := device_state():
        pump.log.note(f"{DIAGNOSIS_MARK} devices ---\n{state}")
    # With PYTHONFAULTHANDLER, Python prints every thread's stack on SIGABRT. Children go first,
    # one at a time, to keep their stacks apart.
    pids = [process.pid for process in reversed(processes) if process.is_python][:16]
    if pids:
        pump.process.send_signal(pids, "STOP")
    for pid in pids:
        pump.log.note(f"{DIAGNOSIS_MARK} Python stacks of process {pid} ---")
        pump.process.send_signal([pid], "ABRT", "CONT")
        if pump.ended_within(0.2):
            break

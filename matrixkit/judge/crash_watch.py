"""`crash_timeout`: ending a job in which one process has crashed, while the others wait for it."""

from __future__ import annotations

from collections import deque

from matrixkit.agent.supervise import Stop
from matrixkit.executors.monitor import JobMonitor
from matrixkit.executors.running import Ending
from matrixkit.judge.context import JobContext

# The logs' sizes are noted this often for each `crash_timeout`, and kept for one and a half of it.
# So a job that went on printing for half that time after an error has got over it.
_SAMPLES = 10
_KEPT_SAMPLES = 16


class CrashWatch:
    def __init__(self, monitor: JobMonitor, context: JobContext) -> None:
        self._monitor = monitor
        self._context = context
        self._sizes = deque([self._sizes_now()], maxlen=_KEPT_SAMPLES)
        self._next_sample = 0.0
        # The sizes at which the output was last read, so that one silence is looked into once.
        self._read_at: list[int] = []

    def check(self) -> Stop | None:
        limit, stopwatch = self._context.settings.crash_timeout, self._monitor.stopwatch
        if limit is None or stopwatch.is_catching_up:
            return None
        sizes = self._sizes_now()
        if stopwatch.elapsed >= self._next_sample:
            self._next_sample = stopwatch.elapsed + limit / _SAMPLES
            self._sizes.append(sizes)
        if stopwatch.silence <= limit or sizes == self._read_at:
            return None
        self._read_at = sizes
        has_crashed = any(map(self._has_crashed, range(len(sizes))))
        # Reading a long output takes a moment, in which the job may have spoken.
        return Stop.CRASH if has_crashed and sizes == self._sizes_now() else None

    def _sizes_now(self) -> list[int]:
        return [log.printed_size for log in self._monitor.logs]

    def _has_crashed(self, worker: int) -> bool:
        from matrixkit.judge.failure import last_crash

        ranges = self._monitor.script_output(worker)
        if not ranges:
            return False
        # An earlier step is over, and nothing waits for its processes.
        start, end = ranges[-1]
        start = max(start, self._sizes[0][worker])
        log, cancel = self._monitor.logs[worker], self._monitor.cancel
        recent = Ending(Stop.CRASH, log, 0, start, cancel, printed_end=end)
        return start < end and last_crash(recent, self._context) is not None

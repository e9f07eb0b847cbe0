"""A container's own running time, worked out from the timestamps that its supervisor sends.

They arrive among the job's output, in order, even if matrixkit was suspended when they were sent.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

# With this much output unread, the job may have had to wait for its reader.
BLOCKING_BYTES = 32 << 10
_LATE_SECONDS = 1.0


class Timestamps:
    """Both results err on the short side, so that neither can make a timeout of a job in time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds = 0.0
        self.longest_silence = 0.0
        self._clock = clock
        self._first: float | None = None
        self._previous = 0.0
        self._silent_since: float | None = None
        self._blocked_seconds = 0.0
        # Output since the last timestamp that was read on time.
        self._backlog = 0
        # Our clock less the container's, from the timestamp that came quickest.
        self._offset = math.inf
        self._last_read = clock()
        self._longest_pause = 0.0
        self._longest_pause_ended = -math.inf

    def add_output(self, size: int) -> None:
        self._note_read()
        self._backlog += size
        self._silent_since = None

    def add(self, stamps: Sequence[float], *, is_end: bool) -> None:
        """Take timestamps that arrived together. With `is_end`, the job ended at the last."""
        now = self._note_read()
        stamp = stamps[-1]
        if self._first is None:
            self._first = self._previous = stamps[0]
        self._offset = min(self._offset, now - stamp)
        is_late = now - stamps[0] - self._offset > _LATE_SECONDS
        # Several come together once the engine has had to queue them. They may then have
        # overtaken any amount of output.
        were_queued = is_late and len(stamps) > 1
        has_backlog = self._backlog >= BLOCKING_BYTES and (is_late or is_end)
        may_have_blocked = were_queued or has_backlog
        if may_have_blocked:
            self._blocked_seconds += stamp - self._previous
        if self._silent_since is None or may_have_blocked or len(stamps) > 1:
            self._silent_since = stamp
        self.longest_silence = max(self.longest_silence, stamp - self._silent_since)
        self._previous = stamp
        if not is_late:
            self._backlog = 0
        # A job that ended while nothing was being read cannot have been waiting for its reader.
        if is_end and stamp + self._offset < self._longest_pause_ended - _LATE_SECONDS:
            self._blocked_seconds = 0.0
        self.seconds = stamp - self._first - self._blocked_seconds

    def _note_read(self) -> float:
        now = self._clock()
        if now - self._last_read > self._longest_pause:
            self._longest_pause, self._longest_pause_ended = now - self._last_read, now
        self._last_read = now
        return now

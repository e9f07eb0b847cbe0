"""Measuring a job's time, although matrixkit itself may be suspended, as by Ctrl-Z."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

# A longer gap between two ticks means that we were not running.
_GAP_SECONDS = 0.5
# After a gap, the output that was waiting has come within this long, and so has the job's end.
_CATCH_UP_SECONDS = 5.0
# With this much output unread, the job may have had to wait for its reader.
BLOCKING_BYTES = 32 << 10
_LATE_SECONDS = 1.0


class Stopwatch:
    """A job's time as matrixkit sees it.

    A gap counts only once the output that follows shows that the job did not wait for us.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.elapsed = 0.0
        self.silence = 0.0
        self._clock = clock
        self._last_tick = self._started = clock()
        self._last_real_tick = time.monotonic()
        self._wall_started = time.time()
        self._was_suspended = False
        self._received = 0
        # Not counted yet: its length, the bytes received before it, and when it is decided.
        self._gap = 0.0
        self._received_before_gap = 0
        self._decide_at = 0.0

    def tick(self, received: int) -> None:
        """Call many times a second, with the number of bytes that the job has printed so far."""
        now, real_now = self._clock(), time.monotonic()
        step = now - self._last_tick
        if real_now - self._last_real_tick > _GAP_SECONDS:
            self._begin_catching_up(step)
        else:
            self.elapsed += step
            self.silence += step
        if self._gap and now >= self._decide_at:
            self._count_gap(received - self._received_before_gap)
        if received != self._received:
            self.silence = 0.0
        self._last_tick, self._last_real_tick, self._received = now, real_now, received

    @property
    def is_catching_up(self) -> bool:
        """Whether the job may have ended in time without our having heard of it yet."""
        return self._gap > 0

    @property
    def job_clock_is_fair(self) -> bool:
        """Whether its own clock counts. Not after a lost connection or this machine's sleep."""
        stood_still = time.time() - self._wall_started - (self._clock() - self._started)
        return self._was_suspended or stood_still < 1.0

    def _begin_catching_up(self, gap: float) -> None:
        if not self._gap:
            self._received_before_gap = self._received
            self._decide_at = self._last_tick + _CATCH_UP_SECONDS
        self._was_suspended = True
        self._gap += gap
        self._decide_at += gap

    def _count_gap(self, backlog: int) -> None:
        if backlog < BLOCKING_BYTES:
            self.elapsed += self._gap
        if backlog == 0:
            self.silence += self._gap
        self._gap = 0.0


class Timestamps:
    """A container's own running time, from the timestamps that its supervisor sends.

    They arrive among the job's output, in order, even if matrixkit was suspended when they were
    sent. Both results err on the short side, so that neither can make a timeout of a job in time.
    """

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

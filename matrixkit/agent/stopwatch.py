"""A job's time as matrixkit sees it, where matrixkit itself may be suspended, as by Ctrl-Z."""

from __future__ import annotations

import time
from collections.abc import Callable

from matrixkit.agent.timestamps import BLOCKING_BYTES

# A longer gap between two looks means that we were not running.
_GAP_SECONDS = 0.5
# After a gap, the output that was waiting has come within this long, and so has the job's end.
_CATCH_UP_SECONDS = 5.0


class Stopwatch:
    """A gap counts only once the output that follows shows that the job did not wait for us."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.elapsed = 0.0
        self.silence = 0.0
        self._clock = clock
        self._last_look = self._started = clock()
        self._last_real_look = time.monotonic()
        self._wall_started = time.time()
        self._was_suspended = False
        self._received = 0
        # Not counted yet: its length, the bytes received before it, and when it is decided.
        self._gap = 0.0
        self._received_before_gap = 0
        self._decide_at = 0.0

    def look(self, received: int) -> None:
        """Call many times a second, with the number of bytes that the job has printed so far."""
        now, real_now = self._clock(), time.monotonic()
        step = now - self._last_look
        if real_now - self._last_real_look > _GAP_SECONDS:
            self._begin_catching_up(step)
        else:
            self.elapsed += step
            self.silence += step
        if self._gap and now >= self._decide_at:
            self._count_gap(received - self._received_before_gap)
        if received != self._received:
            self.silence = 0.0
        self._last_look, self._last_real_look, self._received = now, real_now, received

    @property
    def is_catching_up(self) -> bool:
        """Whether the job may have ended in time without our having heard of it yet."""
        return self._gap > 0

    @property
    def job_clock_is_fair(self) -> bool:
        """False after an outage of the connection or this machine's sleep, which never count."""
        stood_still = time.time() - self._wall_started - (self._clock() - self._started)
        return self._was_suspended or stood_still < 1.0

    def _begin_catching_up(self, gap: float) -> None:
        if not self._gap:
            self._received_before_gap = self._received
            self._decide_at = self._last_look + _CATCH_UP_SECONDS
        self._was_suspended = True
        self._gap += gap
        self._decide_at += gap

    def _count_gap(self, backlog: int) -> None:
        if backlog < BLOCKING_BYTES:
            self.elapsed += self._gap
        if backlog == 0:
            self.silence += self._gap
        self._gap = 0.0

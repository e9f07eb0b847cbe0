"""Taking turns among the output of several workers, so that their lines are not mixed."""

from __future__ import annotations

import threading
import time

# How long the others wait for a worker that is in the middle of a line, as a progress bar stays.
_MID_LINE_SECONDS = 1.0
_MAX_PENDING_BYTES = 1 << 20


class LogMultiplexer:
    def __init__(self, workers: int) -> None:
        self._pending = [bytearray() for _ in range(workers)]
        self._open = set(range(workers))
        # The worker whose output was read last.
        self.current = 0
        # When it began the line that it has not ended yet.
        self._mid_line_since: float | None = None
        self._changed = threading.Condition()

    def write(self, worker: int, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending[worker]) < _MAX_PENDING_BYTES)
            self._pending[worker] += data
            self._changed.notify_all()

    def end(self, worker: int) -> None:
        with self._changed:
            self._open.discard(worker)
            self._changed.notify_all()

    def read(self) -> bytes:
        """Wait for more output, of one worker. Empty once all workers have ended."""
        with self._changed:
            while self._open or any(self._pending):
                worker = self._next_worker()
                if worker is not None:
                    return self._take(worker)
                self._changed.wait(_MID_LINE_SECONDS / 4 if any(self._pending) else None)
        return b""

    def _next_worker(self) -> int | None:
        current, since = self.current, self._mid_line_since
        if since is not None and time.monotonic() - since < _MID_LINE_SECONDS:
            if self._pending[current]:
                return current
            if current in self._open:
                return None
        for step in range(1, len(self._pending) + 1):
            worker = (current + step) % len(self._pending)
            if self._pending[worker]:
                return worker
        return None

    def _take(self, worker: int) -> bytes:
        pending = self._pending[worker]
        # Stopping at a line's end lets the others in.
        size = pending.rfind(b"\n") + 1 or len(pending)
        data = bytes(pending[:size])
        del pending[:size]
        if data.endswith(b"\n"):
            self._mid_line_since = None
        elif worker != self.current or self._mid_line_since is None:
            self._mid_line_since = time.monotonic()
        self.current = worker
        self._changed.notify_all()
        return data

"""Merging the output of several workers into one log."""

from __future__ import annotations

import threading
import time

# How long the others wait for a worker that is silent in the middle of a line.
_MID_LINE_SECONDS = 1.0
_MAX_PENDING_BYTES = 1 << 20


class LogMultiplexer:
    """Puts a heading at each change of worker. Prefixes would hide lines from `^` in `forbid`."""

    def __init__(self, workers: int) -> None:
        self._pending = [bytearray() for _ in range(workers)]
        self._open = set(range(workers))
        # The worker whose output was read last. A single worker never gets a heading.
        self._current: int | None = None if workers > 1 else 0
        self._mid_line = False
        self._last_read_at = 0.0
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
        """Wait for more output. Empty once all workers have ended."""
        with self._changed:
            while self._open or any(self._pending):
                worker = self._next_worker()
                if worker is not None:
                    return self._take(worker)
                self._changed.wait(_MID_LINE_SECONDS / 4 if any(self._pending) else None)
        return b""

    def own_line(self, text: bytes) -> bytes:
        """Make the text a line of its own, to follow what has been read."""
        line = text + b"\n"
        return b"\n" + line if self._mid_line else line

    def _next_worker(self) -> int | None:
        current = self._current or 0
        if self._mid_line:
            if self._pending[current]:
                return current
            silence = time.monotonic() - self._last_read_at
            if current in self._open and silence < _MID_LINE_SECONDS:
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
        if worker != self._current:
            data = self.own_line(b"--- worker %d ---" % worker) + data
        self._current = worker
        self._last_read_at = time.monotonic()
        self._mid_line = not data.endswith(b"\n")
        self._changed.notify_all()
        return data

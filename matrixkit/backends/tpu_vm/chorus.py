"""The output of a slice's workers as one log."""

from __future__ import annotations

import threading
import time

# How long a worker keeps the log while it is silent in the middle of a line.
_PATIENCE_SECONDS = 1.0
_MOST_PENDING = 1 << 20


class Chorus:
    """A heading names each change of speaker. Prefixes would hide lines from `^` in `forbid`."""

    def __init__(self, workers: int) -> None:
        self._pending = [bytearray() for _ in range(workers)]
        self._open = set(range(workers))
        self._speaker: int | None = None if workers > 1 else 0
        self._mid_line = False
        self._spoke_at = 0.0
        self._changed = threading.Condition()

    def write(self, worker: int, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending[worker]) < _MOST_PENDING)
            self._pending[worker] += data
            self._changed.notify_all()

    def end(self, worker: int) -> None:
        with self._changed:
            self._open.discard(worker)
            self._changed.notify_all()

    def read(self) -> bytes:
        """Empty once all have ended."""
        with self._changed:
            while self._open or any(self._pending):
                if (worker := self._next_speaker()) is not None:
                    return self._take(worker)
                self._changed.wait(_PATIENCE_SECONDS / 4 if any(self._pending) else None)
        return b""

    def aside(self, text: bytes) -> bytes:
        """The text as a line of its own, after what has been read."""
        return (b"\n" if self._mid_line else b"") + text + b"\n"

    def _next_speaker(self) -> int | None:
        last, count = self._speaker or 0, len(self._pending)
        if self._mid_line and self._pending[last]:
            return last
        silence = time.monotonic() - self._spoke_at
        if self._mid_line and last in self._open and silence < _PATIENCE_SECONDS:
            return None
        in_turn = ((last + step) % count for step in range(1, count + 1))
        return next((worker for worker in in_turn if self._pending[worker]), None)

    def _take(self, worker: int) -> bytes:
        pending = self._pending[worker]
        # Stopping at a line's end lets the others in.
        size = pending.rfind(b"\n") + 1 or len(pending)
        data = bytes(pending[:size])
        del pending[:size]
        heading = b"" if worker == self._speaker else self.aside(b"--- worker %d ---" % worker)
        self._speaker, self._spoke_at = worker, time.monotonic()
        self._mid_line = not data.endswith(b"\n")
        self._changed.notify_all()
        return heading + data

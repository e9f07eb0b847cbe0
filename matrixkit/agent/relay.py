"""Passing a host job's output on to matrixkit, and timing it while matrixkit may be suspended."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import os
import threading
import time
from collections.abc import Callable
from select import select

_STANDARD_OUTPUT = 1
_SAMPLE_SECONDS = 0.05


class Relay:
    """Copies what is written to `job_output` to this process's standard output."""

    def __init__(self) -> None:
        self._source, self.job_output = os.pipe()
        self._finish_signal, self._finish_trigger = os.pipe()
        self._on_finish: Callable[[], None] | None = None
        self._started = time.monotonic()
        # None while output is being passed on.
        self._silent_since: float | None = self._started
        self._longest_silence = 0.0
        self._blocked_seconds = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def seconds(self) -> float:
        """The job's time so far, less the time in which its output had nowhere to go."""
        return time.monotonic() - self._started - self._blocked_seconds

    def longest_silence(self) -> float:
        since = self._silent_since
        return max(self._longest_silence, 0.0 if since is None else time.monotonic() - since)

    def finish(self, on_finish: Callable[[], None]) -> None:
        """Pass on what is left, and then call `on_finish`. Does not wait."""
        self._on_finish = on_finish
        os.close(self._finish_trigger)

    def _run(self) -> None:
        os.set_blocking(_STANDARD_OUTPUT, False)
        while True:
            ready, _, _ = select([self._source, self._finish_signal], [], [])
            if self._source in ready:
                self._longest_silence = self.longest_silence()
                self._silent_since = None
                self._write(os.read(self._source, 1 << 20))
                self._silent_since = time.monotonic()
            # The job's last write may have come between the looks at the two pipes.
            elif not select([self._source], [], [], 0)[0]:
                break
        assert self._on_finish
        self._on_finish()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(_STANDARD_OUTPUT, data) :]
            except BlockingIOError:
                self._wait_for_room()
            except OSError:
                # matrixkit is gone, and the job is about to be ended.
                return

    def _wait_for_room(self) -> None:
        is_job_blocked = not select([], [self.job_output], [], 0)[1]
        before = time.monotonic()
        select([], [_STANDARD_OUTPUT], [], _SAMPLE_SECONDS)
        if is_job_blocked:
            self._blocked_seconds += time.monotonic() - before

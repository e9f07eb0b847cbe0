"""The processor time that one of a user's patterns may take. Past that, its process ends."""

from __future__ import annotations

import faulthandler
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

# A pattern may fall this far behind a pace of a million characters a second.
MOST_SECONDS = 5.0
_SECONDS_PER_CHARACTER = 1e-6


class TimeBudget:
    def __init__(self) -> None:
        self._seconds_left = MOST_SECONDS

    @staticmethod
    def enable() -> None:
        if sys.platform != "win32":
            # It may have been inherited as ignored or blocked.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])

    @contextmanager
    def spending(self, characters: int) -> Iterator[None]:
        allowed = self._seconds_left + characters * _SECONDS_PER_CHARACTER
        started = time.process_time()
        _end_process_after(allowed)
        yield
        _end_process_after(0)
        left = allowed - (time.process_time() - started)
        self._seconds_left = min(MOST_SECONDS, max(0.01, left))


def _end_process_after(seconds: float) -> None:
    """Set a timer that ends this process even inside `re`. 0 cancels it."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()

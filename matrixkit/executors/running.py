"""Running a job to its end."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from matrixkit.agent.log import Log
from matrixkit.agent.stopwatch import Stopwatch
from matrixkit.agent.supervise import Limits, Stop, supervise
from matrixkit.executors.protocol import Exit, Sandbox
from matrixkit.model.errors import MachineError


@dataclass(frozen=True)
class Ending:
    # Why it had to be stopped, or else how it ended by itself.
    how: Stop | Exit
    log: Log
    # Where its own output begins: in the log, and in `log.printed`.
    start: int
    printed_start: int
    cancel: threading.Event
    # The limit that it went over, if it did so and then ended while matrixkit was not looking.
    overran: Stop | None = None

    @property
    def succeeded(self) -> bool:
        return isinstance(self.how, Exit) and self.how.code == 0 and not self.overran


def run_to_completion(
    sandbox: Sandbox,
    log: Log,
    limits: Limits,
    cancel: threading.Event,
    device_state: Callable[[], str],
) -> Ending:
    """Copy the job's output to the log until it ends, or has to be stopped."""
    process = sandbox.process
    start, printed_start = log.size, log.printed_size
    stopwatch = Stopwatch(limits.clock)
    if stop := supervise(process, log, limits, cancel, device_state, stopwatch):
        return Ending(stop, log, start, printed_start, cancel)
    is_fair = stopwatch.job_clock_is_fair
    end = process.wait()
    overran = limits.exceeded(end.seconds, end.longest_silence) if is_fair else None
    return Ending(end, log, start, printed_start, cancel, overran)


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn this machine's file errors into faults that a result can state."""
    try:
        yield
    except OSError as error:
        raise file_fault(error) from None


def file_fault(error: OSError) -> MachineError:
    problem = f"{error.strerror or error}" + (f": {error.filename}" if error.filename else "")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return MachineError(problem, "free some space, as with 'matrixkit clean'", cause="disk")
    return MachineError(problem, cause="host")

"""Seeing a launched job through to its end."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from matrixkit.agent.log import Log
from matrixkit.agent.supervise import Limits, Stop, supervise
from matrixkit.executors.protocol import Exit, Running
from matrixkit.model.errors import MachineError


@dataclass(frozen=True)
class Ending:
    # Why it had to be stopped, or else how it ended by itself.
    how: Stop | Exit
    log: Log
    # Where its own output begins in the log.
    start: int

    @property
    def succeeded(self) -> bool:
        return isinstance(self.how, Exit) and self.how.code == 0


def see_through(
    running: Running,
    log: Log,
    limits: Limits,
    cancel: threading.Event,
    device_state: Callable[[], str],
) -> Ending:
    start = log.size
    stop = supervise(running, log, limits, cancel, device_state)
    return Ending(stop or running.wait(), log, start)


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

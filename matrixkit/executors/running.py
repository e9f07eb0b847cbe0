"""Running a job to its end: what its supervisor reports, its faults, and what outlives it."""

from __future__ import annotations

import errno
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from matrixkit.agent.log import Log, Position
from matrixkit.agent.supervise import Limits, Stop, supervise
from matrixkit.agent.timing import Timestamps
from matrixkit.executors.monitor import JobMonitor, WorkerRun
from matrixkit.executors.protocol import Exit, Process, Sandbox
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

# Tries to end the job, and says whether it is known to be gone. It may block.
Orphan = Callable[[], bool]

_orphans: ContextVar[list[Orphan]] = ContextVar("orphans")
_MOST_BYTES = 1 << 20
_TIMESTAMP = re.compile(rb"^(clock|ended) (\d+(?:\.\d+)?)\n", re.MULTILINE)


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
    # Where its output ends in `log.printed`, if other output follows it.
    printed_end: int | None = None
    end: int | None = None
    # By their numbers, if there are several.
    workers: tuple[WorkerRun, ...] = ()

    def of_worker(self, run: WorkerRun, how: Stop | Exit) -> Ending:
        """Narrow it to one worker's output."""
        own = Ending(how, run.log, run.start.stored, run.start.printed, self.cancel)
        return own.until(run.end or run.log.position)

    def until(self, end: Position) -> Ending:
        return replace(self, end=end.stored, printed_end=end.printed)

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
    return run_monitored(process, JobMonitor(process, log, limits, cancel, device_state))


def run_monitored(process: Process, monitor: JobMonitor) -> Ending:
    log = monitor.log
    start = log.position
    if stop := supervise(monitor):
        ending = Ending(stop, log, start.stored, start.printed, monitor.cancel)
        ending = ending.until(monitor.stopped_at or log.position)
        return replace(ending, workers=monitor.worker_runs())
    is_fair = monitor.stopwatch.job_clock_is_fair
    end = process.wait()
    overran = monitor.overran(end.seconds, end.longest_silence) if is_fair else None
    ending = Ending(end, log, start.stored, start.printed, monitor.cancel, overran)
    return replace(ending, workers=monitor.worker_runs())


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn this machine's file errors into faults that a result can state."""
    try:
        yield
    except OSError as error:
        raise file_fault(error) from None


def file_fault(error: OSError) -> MachineError:
    problem = str(error.strerror or error)
    if error.filename:
        problem += f": {error.filename}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return MachineError(problem, "free some space, as with 'matrixkit clean'", cause="disk")
    return MachineError(problem, cause="host")


@contextmanager
def collecting_orphans(found: list[Orphan]) -> Iterator[None]:
    """Add to `found` the orphans that this thread's jobs leave, for the holder of their lease."""
    token = _orphans.set(found)
    try:
        yield
    finally:
        _orphans.reset(token)


def report_orphan(orphan: Orphan) -> None:
    """Tell the lease's holder of a job that may outlive its sandbox, and so still use devices."""
    _orphans.get([]).append(orphan)


class Reports:
    """Lines of the form `word` or `word text`."""

    def __init__(self) -> None:
        self._text = b""
        # From the lines `clock SECONDS` and `ended SECONDS`, which are not kept.
        self.timestamps = Timestamps()

    def __str__(self) -> str:
        return one_line(self._text[-4096:].decode(errors="replace"))

    @property
    def lines(self) -> list[str]:
        return self._text.decode(errors="replace").splitlines()

    def add(self, data: bytes | bytearray) -> None:
        if found := _TIMESTAMP.findall(data):
            is_end = found[-1][0] == b"ended"
            self.timestamps.add([float(seconds) for _, seconds in found], is_end=is_end)
            data = _TIMESTAMP.sub(b"", data)
        self._text = (self._text + data)[-_MOST_BYTES:]

    def get(self, word: str) -> str | None:
        """Return the text of the first line that starts with the word."""
        for line in self.lines:
            first, _, text = line.partition(" ")
            if first == word:
                return text
        return None


def warnings_in(lines: Iterable[str]) -> list[str]:
    return [line.removeprefix("warning ") for line in lines if line.startswith("warning ")]

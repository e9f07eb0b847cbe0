"""Choosing, among the workers of a red job, the one that began the failure.

The order in which they ended is not enough. A worker that only lost its peer often ends first,
while the launcher on the other is still printing. So each worker's own log has a say.
"""

from __future__ import annotations

import signal
from enum import Enum, auto

from matrixkit.agent.supervise import Stop
from matrixkit.executors.monitor import WorkerRun
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.judge.context import JobContext
from matrixkit.judge.failure import last_crash, output_of, uncaught_error
from matrixkit.judge.logs import phrases
from matrixkit.judge.timeouts import last_lines

# Of two workers that end within this time, either may have been first.
_SAME_TIME_SECONDS = 1.0
# The exit statuses after a kill or a crash. SIGKILL is 9, which Windows has no name for.
_DIED = {128 + each for each in (9, signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)}


class _Sign(Enum):
    """What a failed worker has to show."""

    OWN_ERROR = auto()
    UNCLEAR = auto()
    LOST_PEER = auto()


def culprit(ending: Ending, context: JobContext) -> WorkerRun | None:
    """None if no worker stands out, as when all were still running at a time limit."""
    failed = [run for run in ending.workers if run.has_failed]
    failed.sort(key=lambda run: run.ended_at)
    unfinished = [run for run in ending.workers if run.exit is None]
    found = _first_with_own_failure(failed, ending, context)
    found = found or next((run for run in unfinished if _has_raised(run, ending, context)), None)
    if found:
        return found
    if isinstance(ending.how, Stop) and unfinished:
        return unfinished[0] if len(unfinished) < len(ending.workers) else None
    return next(iter(failed), None)


def _first_with_own_failure(
    failed: list[WorkerRun], ending: Ending, context: JobContext
) -> WorkerRun | None:
    """One that shows no error of its own yields to one that does, if they ended together."""
    unclear = None
    for run in failed:
        if unclear and run.ended_at > unclear.ended_at + _SAME_TIME_SECONDS:
            break
        assert run.exit
        sign = _sign(run.exit, ending.of_worker(run, run.exit), context)
        if sign is _Sign.OWN_ERROR:
            return run
        if sign is _Sign.UNCLEAR:
            unclear = unclear or run
    return unclear


def _sign(end: Exit, own: Ending, context: JobContext) -> _Sign:
    if end.problem or end.out_of_memory:
        return _Sign.OWN_ERROR
    found = output_of(own, context).first_error()
    if found is None:
        if end.code in _DIED:
            return _Sign.OWN_ERROR
        is_about_peer = any(map(phrases.PEER.search, last_lines(own)[-1:]))
        return _Sign.LOST_PEER if is_about_peer else _Sign.UNCLEAR
    if found.was_waiting or (found.is_consequence and found.blames_peer):
        return _Sign.LOST_PEER
    # A failed look-up reads like an outage, but a worker's name also goes when that worker does.
    return _Sign.UNCLEAR if found.blames_peer else _Sign.OWN_ERROR


def _has_raised(run: WorkerRun, ending: Ending, context: JobContext) -> bool:
    """Whether a process had died of an error on a worker that was still running."""
    find = last_crash if ending.how is Stop.CRASH else uncaught_error
    return find(ending.of_worker(run, ending.how), context) is not None

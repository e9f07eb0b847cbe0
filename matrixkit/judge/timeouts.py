"""The outcome of a job that went over a time limit."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.agent.diagnosis import DIAGNOSIS_MARK
from matrixkit.agent.log import tail
from matrixkit.agent.supervise import Limits, Stop
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.judge.context import JobContext
from matrixkit.judge.failure import last_crash, uncaught_error
from matrixkit.judge.logs.log_pieces import TAIL_BYTES
from matrixkit.judge.logs.log_tail import lines_of
from matrixkit.model.result import Outcome, Status
from matrixkit.model.text import duration, one_line

_EXCERPT_LINES = 15


def last_lines(ending: Ending) -> tuple[str, ...]:
    """Return what the job last printed before it was stopped, masked."""
    output = tail(ending.log.path, TAIL_BYTES, ending.start, ending.end)
    lines = lines_of(output.partition(DIAGNOSIS_MARK)[0])
    return tuple(line[:300] for line in lines[-_EXCERPT_LINES:])


def last_words(lines: Sequence[str]) -> str:
    return f"its last line was: {one_line(lines[-1], 200)}" if lines else "it printed nothing"


def unfinished(outcome: Outcome, ending: Ending, context: JobContext) -> Outcome:
    """Add what a job last did. Often one process has died of an error, and the others wait."""
    if error := uncaught_error(ending, context):
        reason = f"{outcome.reason}; before that: {error.reason}"
        return _with_error(outcome, reason, error, error.fix)
    lines = last_lines(ending)
    return replace(outcome, reason=f"{outcome.reason}; {last_words(lines)}", excerpt=lines)


def timed_out(stop: Stop, ending: Ending, context: JobContext) -> Outcome:
    return unfinished(_over_limit(stop, context.limits), ending, context)


def crashed(ending: Ending, context: JobContext) -> Outcome:
    """Judge a job that was stopped for `crash_timeout`."""
    silence = f"then no output for {duration(context.settings.crash_timeout or 0)}"
    advice = "if it was only quiet after an error that it survives, raise crash_timeout"
    crash = Outcome(status=Status.FAILED, cause="crash", fix=advice)
    error = last_crash(ending, context)
    if error is None:
        return unfinished(replace(crash, reason=f"an error, and {silence}"), ending, context)
    return _with_error(crash, f"{error.reason}; {silence}", error, error.fix or advice)


def _with_error(outcome: Outcome, reason: str, error: Outcome, fix: str | None) -> Outcome:
    return replace(
        outcome,
        reason=reason,
        detail=error.detail,
        rank=error.rank,
        frame=error.frame,
        fix=fix,
        excerpt=error.excerpt,
    )


def _over_limit(stop: Stop, limits: Limits) -> Outcome:
    if stop is Stop.SILENCE:
        return Outcome(
            status=Status.TIMEOUT,
            cause="hang",
            reason=f"no output for {duration(limits.silence or 0)}",
            fix="if it was only quiet, raise silence_timeout",
        )
    return Outcome(
        status=Status.TIMEOUT,
        cause="timeout",
        reason=f"still running after {duration(limits.total or 0)}",
        fix="if it was only slow, raise timeout",
    )


def overran(stop: Stop, end: Exit, ending: Ending, limits: Limits) -> Outcome:
    """Judge a job that went over a limit and ended, as it can while matrixkit is suspended."""
    if stop is Stop.SILENCE:
        what, limit = f"no output for {duration(end.longest_silence)}", limits.silence
    else:
        what, limit = f"it ran for {duration(end.seconds)}", limits.total
    reason = f"{what}, over its limit of {duration(limit or 0)}"
    return replace(_over_limit(stop, limits), reason=reason, excerpt=last_lines(ending))

"""The outcome of one job: whose fault it was, the evidence, and the setting that fixes it."""

from __future__ import annotations

import logging

from msgspec.structs import replace

from matrixkit.agent.log import tail
from matrixkit.agent.supervise import DIAGNOSIS_MARK, Limits, Stop
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending, file_fault
from matrixkit.judge.evidence import TAIL_BYTES
from matrixkit.judge.failure import failed_outcome
from matrixkit.judge.faults import JobContext as JobContext
from matrixkit.judge.log_tail import lines_of
from matrixkit.model.result import Outcome, Result, Status
from matrixkit.model.settings import Quarantine
from matrixkit.model.text import duration, one_line, utc_day

_log = logging.getLogger(__name__)
PASSED = Outcome(status=Status.PASSED, exit_code=0)


def judge(ending: Ending, context: JobContext) -> Outcome:
    _log.debug("judging %s, which ended with %s", ending.log.path, ending.how)
    if ending.how is Stop.CANCELLED:
        return Outcome.cancelled("stopped")
    if ending.log.error:
        return Outcome.of_error(file_fault(ending.log.error))
    if ending.succeeded:
        return PASSED
    if isinstance(ending.how, Stop):
        output = tail(ending.log.path, TAIL_BYTES, ending.start)
        return _timed_out(ending.how, output, context.limits)
    if ending.overran:
        return _overran(ending.overran, ending.how, context.limits)
    return failed_outcome(ending.how, ending, context)


def judge_step(ending: Ending, context: JobContext, title: str) -> Outcome:
    outcome = judge(ending, context)
    if not outcome.status.is_red:
        return outcome
    detail = outcome.reason
    outcome = replace(outcome, reason=f"{title}: {detail}", detail=detail, sick=False)
    if outcome.status is Status.TIMEOUT:
        return replace(outcome, cause="setup", fix="raise setup_timeout")
    if outcome.status is Status.FAILED:
        fix = None if outcome.cause == "memory" else outcome.fix
        return replace(outcome, cause="setup", fix=fix)
    return outcome


def judge_preflight(ending: Ending, context: JobContext) -> Outcome:
    outcome = judge(ending, context)
    if not outcome.status.is_red or ending.log.error:
        return outcome
    return replace(
        outcome,
        status=Status.ERROR,
        cause="preflight",
        reason=f"preflight failed: {outcome.reason}",
        sick=True,
    )


def _timed_out(stop: Stop, output: str, limits: Limits) -> Outcome:
    lines = lines_of(output.partition(DIAGNOSIS_MARK)[0])
    last = f"its last line was: {one_line(lines[-1], 200)}" if lines else "it printed nothing"
    if stop is Stop.SILENCE:
        return Outcome(
            status=Status.TIMEOUT,
            cause="hang",
            reason=f"no output for {duration(limits.silence or 0)}; {last}",
            fix="if it was only quiet, raise silence_timeout",
        )
    return Outcome(
        status=Status.TIMEOUT,
        cause="timeout",
        reason=f"still running after {duration(limits.total or 0)}; {last}",
        fix="if it was only slow, raise timeout",
    )


def _overran(stop: Stop, end: Exit, limits: Limits) -> Outcome:
    """Judge a job that went over a limit and ended, as it can while matrixkit is suspended."""
    if stop is Stop.SILENCE:
        what, limit = f"no output for {duration(end.longest_silence)}", limits.silence
    else:
        what, limit = f"it ran for {duration(end.seconds)}", limits.total
    reason = f"{what}, over its limit of {duration(limit or 0)}"
    return replace(_timed_out(stop, "", limits), reason=reason)


def under_quarantine(result: Result, quarantine: Quarantine | None, started: float) -> Result:
    """Apply a quarantine, which keeps a known failure from turning the run red until its date."""
    if quarantine is None or result.status is Status.SKIPPED:
        return result
    if not quarantine.holds_on(utc_day(started)):
        remark = f"its quarantine ended on {quarantine.until} ({quarantine.reason})"
        return replace(result, remarks=(*result.remarks, remark))
    if result.status is Status.PASSED:
        remark = f"it passed while in quarantine ({quarantine.reason}); if it is fixed, lift that"
        result = replace(result, remarks=(*result.remarks, remark))
    return replace(result, quarantined=True)

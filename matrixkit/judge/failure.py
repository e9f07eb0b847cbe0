"""The outcome of a job that exited with a status other than 0."""

from __future__ import annotations

import logging
import signal

from msgspec.structs import replace

from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.judge.context import JobContext
from matrixkit.judge.faults import with_rule
from matrixkit.judge.logs.evidence import Evidence, Output
from matrixkit.judge.logs.log_pieces import read_pieces
from matrixkit.judge.search import SLOW_FIX, slow_pattern
from matrixkit.model.result import Outcome, Status

_log = logging.getLogger(__name__)


def failed_outcome(end: Exit, ending: Ending, context: JobContext) -> Outcome:
    failed = Outcome(status=Status.FAILED, cause="test", exit_code=end.code)
    if end.problem:
        return replace(failed, cause="script", reason=end.problem)
    if end.out_of_memory:
        limit = context.settings.memory if context.settings.in_container else None
        where = f"its limit of {limit / 2**20:.0f} MiB" if limit else "this machine's memory"
        return replace(
            failed,
            cause="memory",
            reason=f"the kernel killed a process for going over {where}",
            fix="raise memory" if limit else "use less host memory, or lower max_parallel",
        )
    found = output_of(ending, context).evidence(context.settings.log_rules, ending.cancel)
    outcome = _by_evidence(failed, found, context)
    if found.too_slow:
        return replace(outcome, fix=f"{slow_pattern(found.too_slow)}; {SLOW_FIX}")
    return outcome


def uncaught_error(ending: Ending, context: JobContext) -> Outcome | None:
    """Describe the first error that ended a process, a thread or a test, of a job that ran on."""
    return _ran_on_after(output_of(ending, context).first_uncaught(), context)


def last_crash(ending: Ending, context: JobContext) -> Outcome | None:
    """Describe the error after which a job did no more work, if there is one."""
    return _ran_on_after(output_of(ending, context).last_crash(), context)


def _ran_on_after(found: Evidence | None, context: JobContext) -> Outcome | None:
    failed = Outcome(status=Status.FAILED, cause="test")
    return _by_evidence(failed, found, context) if found else None


def output_of(ending: Ending, context: JobContext) -> Output:
    log = ending.log
    end = log.printed_size if ending.printed_end is None else ending.printed_end
    pieces = read_pieces(log, ending.printed_start, end, ending.cancel)
    return Output(pieces, log.secrets, context.settings.workspace, context.ranks)


def _by_evidence(failed: Outcome, found: Evidence, context: JobContext) -> Outcome:
    _log.debug("the log rule that applies is %s", found.rule)
    failed = replace(
        failed,
        reason=found.reason,
        detail=found.line if found.is_error else None,
        rank=found.rank,
        frame=found.frame,
        excerpt=found.excerpt,
    )
    if found.rule:
        return with_rule(failed, found.rule, context)
    reason = found.reason if found.is_error else _plain_reason(failed.exit_code, found.line)
    return replace(failed, reason=reason, fix=found.pipe)


def _plain_reason(code: int | None, line: str | None) -> str:
    status = f"exit status {code}"
    if code is not None and code - 128 in signal.valid_signals() and code - 128 < 32:
        status += f" (as after {signal.Signals(code - 128).name})"
        return f"{status}; its last line was: {line}" if line else status
    return line or f"{status}, with no output"

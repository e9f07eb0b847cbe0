"""The outcome of a job that exited with a status other than 0."""

from __future__ import annotations

import logging
import signal

from msgspec.structs import replace

from matrixkit.agent.log import Log
from matrixkit.agent.masking import CONTEXT
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.judge.evidence import TAIL_BYTES, Evidence, find_evidence
from matrixkit.judge.faults import JobContext, with_rule
from matrixkit.judge.search import SLOW_FIX, slow_pattern
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Settings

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
    found = _evidence(ending, context.settings)
    outcome = _by_evidence(failed, found, context)
    if found.too_slow:
        return replace(outcome, fix=f"{slow_pattern(found.too_slow)}; {SLOW_FIX}")
    return outcome


def _evidence(ending: Ending, settings: Settings) -> Evidence:
    log = ending.log
    end = log.printed_size if ending.printed_end is None else ending.printed_end
    start = max(ending.printed_start, end - TAIL_BYTES - CONTEXT)
    output = _read(log, start, end)
    return find_evidence(
        output[-TAIL_BYTES:].decode(errors="replace"),
        settings.log_rules,
        before=output[:-TAIL_BYTES].decode(errors="replace"),
        secrets=log.secrets,
        cancel=ending.cancel,
    )


def _read(log: Log, start: int, end: int) -> bytes:
    data = bytearray()
    for block in log.printed(start):
        data += block
        if len(data) >= end - start:
            break
    return bytes(data[: end - start])


def _by_evidence(failed: Outcome, found: Evidence, context: JobContext) -> Outcome:
    _log.debug("the log rule that applies is %s", found.rule)
    if (rule := found.rule) is None:
        return replace(failed, reason=_plain_reason(failed.exit_code, found.line), fix=found.pipe)
    return with_rule(replace(failed, reason=found.line), rule, context)


def _plain_reason(code: int | None, line: str | None) -> str:
    status = f"exit status {code}"
    if code is not None and code - 128 in signal.valid_signals() and code - 128 < 32:
        status += f" (as after {signal.Signals(code - 128).name})"
        return f"{status}; its last line was: {line}" if line else status
    return line or f"{status}, with no output"

"""Going back from an error that does not say why, to the line that does."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs import rules
from matrixkit.judge.logs.complaints import BUILD_FAILED, compiler_error
from matrixkit.judge.logs.downloads import outage_behind
from matrixkit.judge.logs.findings import Finding
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line

# Python raises these for what native code has already printed.
_AFTER_A_CRASH = re.compile(r"device-side assert|PanicException")
# An extension's error may quote the compiler's output below it.
_MOST_QUOTED_LINES = 400


def explained(found: Finding, lines: Sequence[Line], others: Sequence[Finding]) -> Finding:
    error = found.error
    if found.rule and found.rule.cause == "nccl":
        return _by_nccl_warning(found, lines)
    if found.rule and found.rule.cause != "module":
        return found
    if behind := outage_behind(error, lines):
        outage, cause = behind
        return Finding(_leading_to(outage, error), rules.OUTAGES[cause])
    if any(BUILD_FAILED.search(each.title) for each in error.chain):
        compiler = compiler_error(lines[: error.last + _MOST_QUOTED_LINES])
        if compiler and compiler.line.index != error.line.index:
            return Finding.of(_leading_to(compiler, error), lines)
    if error.fate is Fate.UNCAUGHT and not error.frames:
        for later in (each.error for each in others if each.error.first > error.last):
            if _AFTER_A_CRASH.search(later.title):
                return Finding(_leading_to(error, later))
    return found


def _by_nccl_warning(found: Finding, lines: Sequence[Line]) -> Finding:
    """NCCL's errors are general. Its warnings, or the `Last error` below, may say more."""
    at = found.error.line.index
    for line in lines[max(0, at - 2000) : at + 6]:
        rule = rules.matching(line.text) if "NCCL WARN" in line.text or line.index > at else None
        if rule and rule.cause != "nccl":
            return Finding(_leading_to(LogError(line, Fate.MENTIONED), found.error), rule)
    return found


def _leading_to(cause: LogError, effect: LogError) -> LogError:
    cause.led_to = effect.chain
    cause.outer_frames = effect.all_frames
    cause.rank = effect.rank if cause.rank is None else cause.rank
    return cause

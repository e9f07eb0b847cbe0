"""Finding, in the end of a failed job's output, the line that explains it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.judge.rules import BUILT_IN
from matrixkit.judge.transcript import Transcript, lines_of
from matrixkit.model.settings import LogRule
from matrixkit.model.text import one_line

TAIL_BYTES = 256 << 10
# A fault that is only mentioned, not raised, counts against the machine only at the very end.
_VERY_END = 5

# Where nothing was raised, the best of these says more than a launcher's last line.
_LAST_WORDS = (
    re.compile(r"Fatal Python error|panicked at"),
    re.compile(r"Signal \d+ \(SIG\w+\) received|terminated with signal"),
    re.compile(r"failed \(exitcode: "),
    re.compile(r"\w"),
    re.compile(r"."),
)


@dataclass(frozen=True)
class Evidence:
    line: str | None
    rule: LogRule | None = None


def explain(text: str, own_rules: Sequence[LogRule]) -> Evidence:
    log = Transcript(lines_of(text))
    at, rule = _by_own_rules(log, own_rules) or _by_table(log) or (_last_words(log), None)
    return Evidence(None if at is None else one_line(log.lines[at]), rule)


def _by_own_rules(log: Transcript, rules: Sequence[LogRule]) -> tuple[int, LogRule] | None:
    # Later layers are more specific, so their rules go first.
    for rule in reversed(rules):
        at = _last(log.lines, re.compile(rule.pattern))
        if at is not None and (rule.fault == "code" or max(log.assertions, default=0) <= at):
            return at, rule
    return None


def _by_table(log: Transcript) -> tuple[int, LogRule | None] | None:
    if log.final in log.assertions:
        return None
    for rule in BUILT_IN:
        pattern = re.compile(rule.pattern)
        for at in log.suspects:
            if not (pattern.search(log.lines[at]) and _ended_it(log, at, rule)):
                continue
            if rule.fault == "transient" and log.assertions:
                # Another attempt might hide it.
                return log.assertions[-1], None
            return at, rule
    return None


def _ended_it(log: Transcript, at: int, rule: LogRule) -> bool:
    """Whether the job is likely to have failed by this line, and not gone on after it."""
    if rule.fault == "transient" and log.was_outlived(at):
        return False
    if log.is_raised(at) or (len(log.lines) - at <= _VERY_END and not log.from_pytest):
        return True
    return rule.fault == "code" and log.final is None and log.last_trailer >= at


def _last_words(log: Transcript) -> int | None:
    transient = (rule.pattern for rule in BUILT_IN if rule.fault == "transient")
    if log.final is not None:
        is_fault = any(re.search(pattern, log.lines[log.final]) for pattern in transient)
        if log.final in log.assertions or not (is_fault and log.was_outlived(log.final)):
            return log.final
    found = (_last(log.lines, pattern) for pattern in _LAST_WORDS)
    return next((at for at in found if at is not None), None)


def _last(lines: Sequence[str], pattern: re.Pattern[str]) -> int | None:
    return next((at for at in reversed(range(len(lines))) if pattern.search(lines[at])), None)

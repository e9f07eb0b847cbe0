"""Finding, in the end of a failed job's output, the line that explains it."""

from __future__ import annotations

import re
import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.agent.masking import Secrets
from matrixkit.judge.excerpt import around_match, masked_text
from matrixkit.judge.log_tail import LogTail, shortened
from matrixkit.judge.rules import BUILT_IN
from matrixkit.judge.search import Findings, Query, search
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import LogRule
from matrixkit.model.text import one_line, plain

TAIL_BYTES = 256 << 10
# A fault that is only mentioned, not raised, counts against the machine only at the very end.
_VERY_END = 5
# It follows the cell's own output, which may have ended in the middle of a line.
_PIPE_MESSAGE = re.compile(r"matrixkit: ([^\n]{1,300}, line \d+: a pipe hid [^\n]*)")

# Where nothing was raised, the best of these says more than a launcher's last line.
_FALLBACK_PATTERNS = (
    re.compile(r"Fatal Python error|panicked at"),
    re.compile(r"Signal \d+ \(SIG\w+\) received|terminated with signal"),
    re.compile(r"failed \(exitcode: "),
    re.compile(r"\w"),
    re.compile(r"."),
)


@dataclass(frozen=True)
class Evidence:
    # Masked.
    line: str | None
    rule: LogRule | None = None
    # One of the user's rules that had to be given up.
    too_slow: Query | None = None
    # Where a pipe hid the failure, and what to do if that was meant. Masked.
    pipe: str | None = None


def find_evidence(
    text: str,
    user_rules: Sequence[LogRule],
    *,
    before: str = "",
    secrets: Secrets | None = None,
    cancel: threading.Event | None = None,
) -> Evidence:
    """Find the line and rule that explain unmasked `text`. `before` only helps to mask it."""
    before, text = _printable(before), _printable(text)
    secrets = secrets or Secrets()
    pipe = None
    if messages := _PIPE_MESSAGE.findall(text):
        pipe = one_line(secrets.mask_text(messages[-1]), 500)
        text = _PIPE_MESSAGE.sub("", text)
    found_lines = [line.span() for line in re.finditer(r"[^\n]+", text)]
    log = LogTail([shortened(text[start:end]) for start, end in found_lines])
    findings = _search(user_rules, text, cancel)
    starts = [start for start, _ in found_lines]
    span: tuple[int, int] | None
    rule: LogRule | None
    if own := _by_user_rules(log, user_rules, findings, starts):
        span, rule = own
    else:
        at, rule = _by_built_in_rules(log) or (_fallback_line(log), None)
        span = None if at is None else _span_of(rule, log.lines[at], *found_lines[at])
    # With no error to show, a writer whose reader stopped early has only cut-off output.
    is_unclear = pipe and "stopped early" in pipe and rule is None and log.final is None
    if span is None or is_unclear:
        return Evidence(pipe, rule, findings.too_slow)
    excerpts = around_match(before + text, len(before) + span[0], len(before) + span[1])
    return Evidence(one_line(masked_text(excerpts, secrets)), rule, findings.too_slow, pipe)


def _printable(text: str) -> str:
    """Strip control characters. A progress bar's carriage returns end lines too."""
    lines = plain(text.replace("\r", "\n")).split("\n")
    return "\n".join(line.rstrip() for line in lines)


def _search(rules: Sequence[LogRule], text: str, cancel: threading.Event | None) -> Findings:
    # Later layers are more specific, so their rules go first.
    queries = [("log_rules", rule.pattern) for rule in reversed(rules)]
    try:
        return search(queries, [text.encode()], cancel)
    except (StoppedError, MachineError, OSError):
        # The job has failed, whatever the rules would have called it.
        return Findings()


def _by_user_rules(
    log: LogTail, rules: Sequence[LogRule], findings: Findings, line_starts: Sequence[int]
) -> tuple[tuple[int, int], LogRule] | None:
    for rule in reversed(rules):
        for match in findings.found.get(("log_rules", rule.pattern), []):
            at = bisect_right(line_starts, match.start) - 1
            if rule.fault == "code" or max(log.assertions, default=0) <= at:
                return (match.start, match.end), rule
    return None


def _span_of(rule: LogRule | None, line: str, start: int, end: int) -> tuple[int, int]:
    """Find where in the output a built-in rule matches, given its line as the log tail has it."""
    match = re.search(rule.pattern, line) if rule else None
    if match is None:
        return start, start
    # The end of a shortened line is the end of the whole one.
    offset = start if match.start() < len(line) // 2 else end - len(line)
    return offset + match.start(), offset + match.start()


def _by_built_in_rules(log: LogTail) -> tuple[int, LogRule | None] | None:
    if log.final in log.assertions:
        return None
    for rule in BUILT_IN:
        pattern = re.compile(rule.pattern)
        for at in log.candidates:
            if not (pattern.search(log.lines[at]) and _caused_failure(log, at, rule)):
                continue
            if rule.fault == "transient" and log.assertions:
                # Another attempt might hide it.
                return log.assertions[-1], None
            return at, rule
    return None


def _caused_failure(log: LogTail, at: int, rule: LogRule) -> bool:
    """Whether the job is likely to have failed by this line, and not gone on after it."""
    if rule.fault == "transient" and log.continued_after(at):
        return False
    if log.is_raised(at) or (len(log.lines) - at <= _VERY_END and not log.from_pytest):
        return True
    return rule.fault == "code" and log.final is None and log.last_secondary >= at


def _fallback_line(log: LogTail) -> int | None:
    """Pick the line to show when no rule matches."""
    transient = (rule.pattern for rule in BUILT_IN if rule.fault == "transient")
    if log.final is not None:
        is_fault = any(re.search(each, log.lines[log.final]) for each in transient)
        if log.final in log.assertions or not (is_fault and log.continued_after(log.final)):
            return log.final
    for pattern in _FALLBACK_PATTERNS:
        for at in reversed(range(len(log.lines))):
            if pattern.search(log.lines[at]):
                return at
    return None

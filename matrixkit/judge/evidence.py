"""Finding, in the end of a failed job's output, the line that explains it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.judge.rules import BUILT_IN
from matrixkit.model.settings import LogRule
from matrixkit.model.text import one_line, plain

TAIL_BYTES = 256 << 10
_LONGEST_LINE = 2000
# Launchers print long trailers after the real error.
_NEAR_END = 300
# A fault that is only mentioned, not raised, counts against the machine only at the very end.
_VERY_END = 5

_PREFIX = r"(?:\[[^\]]{0,40}\]:? *|E +|\([^)]{0,60}\) *){0,3}"
_EXCEPTION = re.compile(rf"{_PREFIX}[\w.]*(?:Error|Exception)(?::|$)")
_ASSERTION = re.compile(rf"{_PREFIX}(?:AssertionError\b|assert )|.*\bAssertion .* failed")
# These only pass on a failure that was reported above them.
_WRAPPER = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException"
    r"|SignalException|Connection (?:reset|closed) by peer|BrokenPipeError|Engine core init"
)
_RECOVERY = re.compile(r"(?i)\b(?:retrying|retried|recovered|succeeded)\b")


@dataclass(frozen=True)
class Evidence:
    line: str | None
    rule: LogRule | None = None


def lines_of(text: str) -> list[str]:
    """A progress bar redraws its line with carriage returns, so those end lines too."""
    lines = (plain(line[:_LONGEST_LINE]).rstrip() for line in re.split(r"[\r\n]+", text))
    return [line for line in lines if line]


def explain(text: str, own_rules: Sequence[LogRule]) -> Evidence:
    lines = lines_of(text)
    asserted = any(map(_ASSERTION.match, lines))
    # Later layers are more specific, so their rules go first.
    for rule in reversed(own_rules):
        at = _last(lines, re.compile(rule.pattern))
        if at is not None and (
            rule.fault == "code" or not any(map(_ASSERTION.match, lines[at + 1 :]))
        ):
            return Evidence(one_line(lines[at]), rule)
    lines = lines[-_NEAR_END:]
    final = _last_unexplained_error(lines)
    for rule in BUILT_IN:
        at = _last(lines, re.compile(rule.pattern))
        if at is None or (final is not None and at < final):
            continue
        if rule.fault == "code" or _blames_machine(lines, at, rule, asserted):
            return Evidence(one_line(lines[at]), rule)
    if final is not None:
        return Evidence(one_line(lines[final]))
    return Evidence(one_line(lines[-1]) if lines else None)


def _last(lines: Sequence[str], pattern: re.Pattern[str]) -> int | None:
    return next((at for at in reversed(range(len(lines))) if pattern.search(lines[at])), None)


def _last_unexplained_error(lines: Sequence[str]) -> int | None:
    """The program lived to raise this, so nothing that it printed earlier is why it failed."""
    for at in reversed(range(len(lines))):
        line = lines[at]
        if _ASSERTION.match(line):
            return at
        known = _WRAPPER.search(line) or any(re.search(rule.pattern, line) for rule in BUILT_IN)
        if _EXCEPTION.match(line) and not known:
            return at
    return None


def _blames_machine(lines: Sequence[str], at: int, rule: LogRule, asserted: bool) -> bool:
    if rule.fault == "transient" and (asserted or any(map(_RECOVERY.search, lines[at:]))):
        return False
    pattern = re.compile(rule.pattern)
    raised = any(pattern.search(line) and _EXCEPTION.match(line) for line in lines[: at + 1])
    traced = any("Traceback (most recent" in line or line.startswith("E  ") for line in lines[:at])
    return (raised and traced) or len(lines) - at <= _VERY_END

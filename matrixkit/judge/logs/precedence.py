"""Which goes first, of several errors that could each have ended a job."""

from __future__ import annotations

import re

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.findings import Finding
from matrixkit.judge.logs.log_error import Fate

_STAGE_FAILED = re.compile(r"(?i)\bfail|\babort|could not|unable to|\breturned \d")


def earliest(standing: list[Finding]) -> Finding | None:
    """Take the first, unless it is the machine's and would hide a fault of the code."""
    if not standing:
        return None
    first = standing[0]
    if first.was_waiting:
        others = (each for each in standing if each.error.line.source != first.error.line.source)
        return next((each for each in others if not each.was_waiting), first)
    for later in [] if first.blames_code else standing[1:]:
        may_follow = phrases.MISSING.search(later.error.message) or later.was_waiting
        may_follow = may_follow or is_general(later.error.title)
        is_separate = later.error.fate is Fate.FAILED_TEST or not may_follow
        if phrases.ASSERTION.match(later.error.title):
            return later
        if first.is_transient and later.blames_code and is_separate:
            return later
    return first


def most_telling(complaints: list[Finding]) -> Finding | None:
    """Tools say one thing in several lines, and some give the cause first and others last."""
    if not complaints:
        return None
    first = complaints[0]
    definite = [each for each in complaints if phrases.DEFINITE.search(each.error.title)]
    if first.is_transient:
        return next((each for each in definite if each.blames_code), first)
    if first.rule or first in definite:
        return first
    is_fetch = phrases.FETCHING.search(first.error.title)
    known = [each for each in complaints if each.rule and (is_fetch or not each.is_transient)]
    return next(iter([*definite, *known]), first)


def is_general(title: str) -> bool:
    """Whether the error only says, in a program's own words, that some stage failed."""
    words = title.partition(": ")[2]
    return len(words) < 80 and not phrases.BUG.match(title) and bool(_STAGE_FAILED.search(words))

"""How pytest says that it ended, and how that joins the reason of an outcome."""

from __future__ import annotations

import re

from msgspec.structs import replace

from matrixkit.model.result import Outcome

# pytest's exit statuses.
TESTS_FAILED, INTERRUPTED, INTERNAL_ERROR, USAGE_ERROR, NO_TESTS = 1, 2, 3, 4, 5
_PART = re.compile(r"(?:step|service) [^:]+: ")
SUMMARY = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*\d+ (?:passed|failed|skipped|errors?)(?:, \d+ [\w ]{1,30}){0,9}"
    r" in \d+\.\d\ds",
    re.MULTILINE,
)


def followed_by(outcome: Outcome, more: str) -> Outcome:
    detail = outcome.detail or outcome.reason
    return replace(outcome, reason=f"{outcome.reason}; {more}", detail=detail)


def part_of(outcome: Outcome) -> str:
    """The words with which a reason names its step or service."""
    found = _PART.match(outcome.reason or "")
    return found[0] if found else ""

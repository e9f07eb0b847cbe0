"""Whether two failures are the same failure."""

from __future__ import annotations

import re
from difflib import SequenceMatcher

from matrixkit.judge.logs.evidence import LED_TO
from matrixkit.judge.logs.prefixes import Prefixes
from matrixkit.model.result import Outcome, Status

# What changes from run to run: folders, temporary names, numbers, addresses and hashes.
_INCIDENTAL = re.compile(
    r"\S*/|\btmp\w+|\b(?:0x)?[a-f]*\d[\da-f]*(?:[.e+-]+\d+)*\w*|\b(?:nan|inf)\b"
)
_TEST_NAME = re.compile(r"(?<=\.py)::\S*[^\s:;,]")
_QUOTED_NAME = re.compile(r"'([A-Za-z_][\w.]*)'")
_LEAST_SHARED = 0.8


def is_same_kind(a: Outcome, b: Outcome) -> bool:
    # A cell that fails one of these is stopped, unless it happens to end first.
    is_same_exit = a.exit_code == b.exit_code or a.cause in ("forbid", "metric")
    return (a.status, a.cause) == (b.status, b.cause) and is_same_exit


def is_same_failure(a: Outcome, b: Outcome) -> bool:
    if not is_same_kind(a, b):
        return False
    # These strike at any line.
    if a.status is Status.TIMEOUT or a.cause in ("memory", "gpu-memory"):
        return True
    ours, theirs = (_TEST_NAME.findall(each.reason or "") for each in (a, b))
    if ours and theirs and ours[0] != theirs[0]:
        # A reason gives the error of the first test to fail, and under xdist that varies.
        return ours[0] in theirs and theirs[0] in ours
    if a.detail and b.detail:
        return _are_alike(a.detail, b.detail)
    return any(_are_alike(first, second) for first in _messages(a) for second in _messages(b))


def _messages(outcome: Outcome) -> list[str]:
    """What went wrong, without a step's title or a command's place, which would outweigh it."""
    reason = outcome.reason or ""
    if outcome.detail is not None:
        # Older records name the last exception of a chain, and no command that failed in silence.
        without_command = outcome.detail.split("' ended with ")[1:] if outcome.command else []
        return [outcome.detail, *reason.split(LED_TO)[1:], *without_command]
    if outcome.cause != "setup":
        return [reason]
    # Older records have only "set-up: TITLE: DETAIL", in which the title may hold colons too.
    parts = reason.split(": ")
    return [": ".join(parts[start:]) for start in range(len(parts))]


def _are_alike(a: str, b: str) -> bool:
    # As in "No module named 'x'", one name may be all that tells two errors apart. One message may
    # have been cut short.
    names = (_QUOTED_NAME.findall(_INCIDENTAL.sub(" ", each)) for each in (a, b))
    if any(ours != theirs for ours, theirs in zip(*names, strict=False)):
        return False
    first, second = _words(a), _words(b)
    return first[:1] == second[:1] and SequenceMatcher(None, first, second).ratio() >= _LEAST_SHARED


def _words(message: str) -> list[str]:
    # Older records keep what a launcher or pytest put before the line.
    message = message[Prefixes().of(message).length :].removeprefix("E ")
    return re.findall(r"\w+", _INCIDENTAL.sub(" ", message))

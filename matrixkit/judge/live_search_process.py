"""The program that follows a running job's output, until that has failed a check for good.

Its input is a line of JSON with the `forbid` patterns and the metrics' bounds, and then the output.
It exits with `FOUND` only for a match that no later output can undo. The words for the failure come
from the ordinary search, once the job has been stopped.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from io import BufferedReader
from typing import cast

from matrixkit.agent.masking import CONTEXT
from matrixkit.judge.curve_scan import capture_span, finite_number
from matrixkit.judge.pattern import Lookahead, Pattern
from matrixkit.judge.search_input import output_texts
from matrixkit.judge.time_budget import TimeBudget

FOUND = 10
_BLOCK = 512 << 10
# A match that has begun this far back is left to the ordinary search.
_REACH = 16 << 10


class Check:
    def __init__(self, source: str) -> None:
        self.pattern = Pattern(source)
        self.budget = TimeBudget()
        # No match that is still to be looked at starts before this.
        self.start = 0

    def is_failed_by(self, text: str) -> bool:
        raise NotImplementedError


class Forbidden(Check):
    def is_failed_by(self, text: str) -> bool:
        lookahead = self.pattern.lookahead
        if lookahead is not Lookahead.LINE:
            match = next(self.pattern.matches(text, self.start), None)
            if match is None:
                return False
            if lookahead is Lookahead.NONE or match.end() < len(text):
                return True
        # To an anchor or a lookahead, the end of the text then looks as the line feed does.
        end = text.rfind("\n", self.start)
        return end >= 0 and any(self.pattern.matches(text[:end], self.start))


class Bounded(Check):
    """A number may get more digits, so it counts only once its line has ended."""

    def __init__(self, source: str, low: float | None, high: float | None) -> None:
        super().__init__(source)
        self._low = -math.inf if low is None else low
        self._high = math.inf if high is None else high

    def is_failed_by(self, text: str) -> bool:
        # With the line feed, which may be what ends the number, as in `([0-9.]+)\D`.
        end = text.rfind("\n", self.start) + 1
        for match in self.pattern.matches(text[:end], self.start) if end else ():
            capture = text[slice(*capture_span(match))]
            if match.end() == end and (
                not capture.strip() or self.pattern.lookahead is Lookahead.LINE
            ):
                # The next line may have the number, or undo the match.
                return False
            value = finite_number(capture)
            if value is None or not self._low <= value <= self._high:
                return True
            self.start = match.end()
        return False


def has_failed(checks: Sequence[Check], blocks: Iterable[bytes]) -> bool:
    checks = [each for each in checks if each.pattern.lookahead is not Lookahead.ANY]
    text = ""
    for more in output_texts(blocks):
        text += more
        for check in checks:
            with check.budget.spending(len(text) - check.start):
                if check.is_failed_by(text):
                    return True
        resume = _resume_point(text)
        # What stays before that is for lookbehinds.
        dropped = max(0, resume - CONTEXT)
        text = text[dropped:]
        for check in checks:
            check.start = max(check.start, resume) - dropped
    return False


def _resume_point(text: str) -> int:
    """Go back to the start of a line, or in a very long line to that of a word."""
    line_start = text.rfind("\n", 0, max(0, len(text) - _REACH)) + 1
    if len(text) - line_start <= _BLOCK:
        return line_start
    return text.find(" ", len(text) - _BLOCK) + 1 or len(text)


def main() -> None:
    TimeBudget.enable()
    stream = cast("BufferedReader", sys.stdin.buffer)
    forbidden, bounded = json.loads(stream.readline())
    checks = [*map(Forbidden, forbidden), *(Bounded(*each) for each in bounded)]
    # `read1` takes what has come, and does not wait for a whole block.
    blocks = iter(partial(stream.read1, _BLOCK), b"")
    sys.exit(FOUND if has_failed(checks, blocks) else 0)

"""Following every match of a metric through the output. This runs in the search process."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from matrixkit.agent.masking import Secrets
from matrixkit.judge.excerpt import Excerpt, line_of_capture
from matrixkit.model.captures import STEP_GROUP, value_group
from matrixkit.model.tolerance import Tolerance

# Of each metric, this many are stored and can be compared. Bounds hold for any number of points.
MAX_POINTS = 250_000
# A secret that is shorter, such as `1`, is part of a number by chance.
SHORTEST_IN_NUMBER = 4


class CurveRules(NamedTuple):
    """What each point of one metric is held to."""

    name: str
    pattern: str
    min: float | None
    max: float | None
    # Empty if there is nothing to compare with.
    golden: Sequence[float]
    tolerance: str | None


class Point(NamedTuple):
    """One match, with the text to show for it. That is not masked yet."""

    # From 1.
    number: int
    capture: Excerpt
    step: Excerpt | None
    line: list[Excerpt]

    @classmethod
    def of(cls, number: int, match: re.Match[str]) -> Point:
        text = match.string
        start, end = capture_span(match)
        step = None
        if match.re.groups > 1 and match[STEP_GROUP]:
            step = Excerpt.of(text, *match.span(STEP_GROUP))
        return cls(number, Excerpt.of(text, start, end), step, line_of_capture(text, start, end))

    @classmethod
    def decode(cls, fields: list[Any]) -> Point:
        number, capture, step, line = fields
        return cls(number, Excerpt(*capture), step and Excerpt(*step), [Excerpt(*e) for e in line])


class ScannedCurve(NamedTuple):
    points: int
    # The first MAX_POINTS. None for one that is no finite number, or holds a secret.
    values: list[float | None]
    holds_secret: bool
    # The first that is no finite number or is out of bounds.
    first_invalid: Point | None
    # The first that is too far from its golden value, or has none.
    first_off: Point | None
    last: Point | None

    @classmethod
    def decode(cls, fields: list[Any]) -> ScannedCurve:
        points, values, holds_secret, *shown = fields
        invalid, off, last = (each and Point.decode(each) for each in shown)
        return cls(points, values, holds_secret, invalid, off, last)


class CurveScan:
    def __init__(self, rules: CurveRules, secrets: Secrets) -> None:
        self.rules = rules
        self._secrets = secrets
        self._tolerance = Tolerance.parse(rules.tolerance or "0")
        self._low = -math.inf if rules.min is None else rules.min
        self._high = math.inf if rules.max is None else rules.max
        self._points = 0
        self._values: list[float | None] = []
        self._holds_secret = False
        self._first_invalid: Point | None = None
        self._first_off: Point | None = None
        self._last: Point | None = None

    def add(self, matches: Sequence[re.Match[str]]) -> None:
        """Take in the matches of one piece of text. There is at least one."""
        group = value_group(matches[0].re)
        values = [finite_number(match[group] or "") for match in matches]
        for match, value in zip(matches, values, strict=True):
            self._points += 1
            if value is None or not self._low <= value <= self._high:
                self._first_invalid = self._first_invalid or Point.of(self._points, match)
            elif self.rules.golden and not self._first_off and not self._matches_golden(value):
                self._first_off = Point.of(self._points, match)
        self._last = Point.of(self._points, matches[-1])
        if room := MAX_POINTS - len(self._values):
            self._store(matches[:room], values[:room])

    def result(self) -> ScannedCurve:
        shown = (self._first_invalid, self._first_off, self._last)
        return ScannedCurve(self._points, self._values, self._holds_secret, *shown)

    def _matches_golden(self, value: float) -> bool:
        golden = self.rules.golden
        if self._points > len(golden):
            return False
        return self._tolerance.allows(value, golden[self._points - 1])

    def _store(self, matches: Sequence[re.Match[str]], values: list[float | None]) -> None:
        secrets = _SecretsIn(matches[0].string, self._secrets)
        for match, value in zip(matches, values, strict=True):
            is_secret = value is not None and secrets.reach(match)
            self._holds_secret = self._holds_secret or is_secret
            self._values.append(None if is_secret else value)


class _SecretsIn:
    """Where a text holds secrets. Masking each capture would search the text once for each."""

    def __init__(self, text: str, secrets: Secrets) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        data = text.encode()
        byte = character = 0
        for span in secrets.spans(data) if secrets else ():
            for edge, edges in zip(span, (self._starts, self._ends), strict=True):
                character += len(data[byte:edge].decode(errors="ignore"))
                byte = edge
                edges.append(character)

    def reach(self, match: re.Match[str]) -> bool:
        """Whether the capture is a secret, lies in one, or has a part of one that is not short."""
        if not self._starts:
            return False
        start, end = capture_span(match)
        number = match.string[start:end].strip()
        start = match.string.index(number, start)
        end = start + len(number)
        for index in range(bisect_right(self._ends, start), len(self._starts)):
            first, last = self._starts[index], self._ends[index]
            if first >= end:
                break
            if last - first >= SHORTEST_IN_NUMBER or first <= start < end <= last:
                return True
        return False


def capture_span(match: re.Match[str]) -> tuple[int, int]:
    """Find the value. A group that took no part in the match is empty, at the match's start."""
    start, end = match.span(value_group(match.re))
    return (start, end) if start >= 0 else (match.start(), match.start())


def finite_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None

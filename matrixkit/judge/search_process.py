"""The program that searches output for users' patterns. Nothing can interrupt `re` in-process.

Its input is a line of JSON with the patterns, the curves' rules and the secrets, and then the
output. It prints one JSON list for each event: `["searching", KEY, PATTERN]` before each search,
`["found", KEY, PATTERN, PARTS]`, and `["curve", KEY, PATTERN, NAME, CURVE]`.
A pattern that uses up its time ends this process, so the last `searching` names it.
"""

from __future__ import annotations

import json
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import takewhile
from typing import IO, NamedTuple

from matrixkit.agent.masking import CONTEXT, Secrets
from matrixkit.judge.curve_scan import CurveRules, CurveScan, capture_span
from matrixkit.judge.excerpt import Excerpt, around_match
from matrixkit.judge.pattern import Pattern
from matrixkit.judge.search_input import output_texts
from matrixkit.judge.time_budget import TimeBudget

_BLOCK = 512 << 10
# A match that spans lines is found if it is shorter than this.
_OVERLAP = CONTEXT
_LONGEST_LINE = 4 << 20


class Window(NamedTuple):
    """Matches that start from `start` to before `stop` are this window's. The rest is context."""

    text: str
    start: int
    stop: int


class Search:
    def __init__(self, key: str, source: str, scans: Sequence[CurveScan]) -> None:
        self.key, self.source = key, source
        self._scans = [each for each in scans if ("metrics", each.rules.pattern) == (key, source)]
        self.found: list[Excerpt] | None = None
        self._pattern = Pattern(source)
        self._budget = TimeBudget()
        # How far its last match reached into the next window.
        self._overhang = 0

    def first_in(self, window: Window) -> None:
        with self._time_limit(len(window.text)):
            match = next(self._matches(window), None)
        if match:
            self.found = around_match(window.text, *match.span())
            self.report()

    def captures_in(self, window: Window) -> None:
        with self._time_limit(len(window.text)):
            matches = list(deque(self._matches(window), maxlen=None if self._scans else 1))
        self._overhang = max(0, matches[-1].end() - window.stop) if matches else 0
        if matches:
            self.found = [Excerpt.of(window.text, *capture_span(matches[-1]))]
            for scan in self._scans:
                scan.add(matches)

    def last_line_in(self, text: str) -> None:
        """Report where the last matching line matches, with no context."""
        with self._time_limit(len(text)):
            for line in reversed(list(re.finditer(r"[^\n]+", text))):
                if match := next(self._pattern.matches(line[0]), None):
                    start, end = (line.start() + at for at in match.span())
                    self.found = [Excerpt("", start, end)]
                    break
        self.report()

    def report(self) -> None:
        if self.found is not None:
            _report_event("found", self.key, self.source, self.found)
        for scan in self._scans:
            _report_event("curve", self.key, self.source, scan.rules.name, scan.result())

    def _matches(self, window: Window) -> Iterator[re.Match[str]]:
        matches = self._pattern.matches(window.text, window.start + self._overhang)
        return takewhile(lambda match: match.start() < window.stop, matches)

    def _time_limit(self, characters: int) -> AbstractContextManager[None]:
        _report_event("searching", self.key, self.source)
        return self._budget.spending(characters)


def _windows(stream: IO[bytes]) -> Iterator[Window]:
    text, start = "", 0
    for more in output_texts(iter(partial(stream.read, _BLOCK), b"")):
        text += more
        limit = max(0, len(text) - _OVERLAP)
        stop = text.rfind("\n", start, limit) + 1
        if not stop and limit - start > _LONGEST_LINE:
            stop = limit
        if stop:
            yield Window(text, start, stop)
            start = min(stop, CONTEXT)
            text = text[stop - start :]
    # An empty match at the very end counts too.
    yield Window(text, start, len(text) + 1)


def _report_event(*event: object) -> None:
    print(json.dumps(event), flush=True)


def main() -> None:
    TimeBudget.enable()
    stream = sys.stdin.buffer
    queries, curves, secret_values = json.loads(stream.readline())
    secrets = Secrets(secret_values)
    scans = [CurveScan(CurveRules(*rules), secrets) for rules in curves]
    searches = [Search(key, source, scans) for key, source in queries]
    if searches[0].key == "log_rules":
        text = stream.read().decode()
        for search in searches:
            search.last_line_in(text)
        return
    for window in _windows(stream):
        for search in searches:
            if search.key == "metrics":
                search.captures_in(window)
            elif search.found is None:
                search.first_in(window)
    for search in searches:
        if search.key == "metrics":
            search.report()

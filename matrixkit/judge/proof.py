"""`expect`, `forbid` and `metrics`: what a cell's output must show before exit 0 is a pass."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Metric, Settings
from matrixkit.model.text import one_line, without_colour

# Small, because no other thread runs during a search.
_WINDOW = 512 << 10
# A match that spans lines is found if it is shorter than half of this.
_OVERLAP = 64 << 10
_TRACEBACK = b"Traceback (most recent call last)"


@dataclass
class Proof:
    """What the whole of one log holds."""

    settings: Settings
    expected: set[str] = field(default_factory=set)
    forbidden: tuple[str, str] | None = None
    captures: dict[str, str] = field(default_factory=dict)
    has_traceback: bool = False

    @property
    def metrics(self) -> dict[str, float]:
        numbers = {name: _number(text) for name, text in self.captures.items()}
        return {name: number for name, number in numbers.items() if number is not None}

    def objection(self) -> Outcome | None:
        if self.forbidden:
            pattern, line = self.forbidden
            return _failed("forbid", f"the output matches forbid '{pattern}': {line}")
        for pattern in self.settings.expect:
            if pattern not in self.expected:
                return _failed("expect", f"it exited 0, but no output matches expect '{pattern}'")
        for name, metric in self.settings.metrics.items():
            if problem := _metric_problem(metric, self.captures.get(name)):
                return _failed("metric", f"the metric {name} {problem}")
        return None

    def read(self, data: bytes) -> None:
        self.has_traceback = self.has_traceback or _TRACEBACK in data
        settings = self.settings
        if not (settings.expect or settings.forbid or settings.metrics):
            return
        text = without_colour(data.decode(errors="replace"))
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        for pattern in set(settings.expect) - self.expected:
            if re.search(pattern, text, re.MULTILINE):
                self.expected.add(pattern)
        for pattern in settings.forbid:
            if not self.forbidden and (found := re.search(pattern, text, re.MULTILINE)):
                start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 100)
                self.forbidden = pattern, text[start : start + 400].partition("\n")[0]
        for name, metric in settings.metrics.items():
            for last in deque(re.finditer(metric.pattern, text, re.MULTILINE), maxlen=1):
                self.captures[name] = last[last.re.groups] or ""


def examine(log: Path, start: int, settings: Settings) -> Proof:
    proof = Proof(settings)
    for window in _windows(log, start):
        proof.read(window)
    return proof


def _windows(log: Path, start: int) -> Iterator[bytes]:
    """Overlapping parts that begin and end with whole lines, where lines are of ordinary length."""
    with log.open("rb") as file:
        file.seek(start)
        carried = b""
        while data := file.read(_WINDOW):
            yield (window := carried + data + file.readline(_OVERLAP))
            carried = window[-_OVERLAP:]
            carried = carried[carried.find(b"\n", 0, _OVERLAP // 2) + 1 :]


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _metric_problem(metric: Metric, capture: str | None) -> str | None:
    if capture is None:
        return f"was never printed: no output matches '{metric.pattern}'"
    if (number := _number(capture)) is None:
        return f"is '{capture[:50]}', which is not a finite number"
    if metric.min is not None and number < metric.min:
        return f"is {capture.strip()}, below its min of {metric.min:.15g}"
    if metric.max is not None and number > metric.max:
        return f"is {capture.strip()}, above its max of {metric.max:.15g}"
    return None


def _failed(cause: str, reason: str) -> Outcome:
    return Outcome(status=Status.FAILED, cause=cause, reason=one_line(reason, 400), exit_code=0)

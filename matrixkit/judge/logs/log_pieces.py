"""Reading the parts of a log that may explain a failure, in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator

from matrixkit.agent.log import Log
from matrixkit.agent.masking import CONTEXT
from matrixkit.judge.excerpt import Excerpt
from matrixkit.judge.output_checks import contains
from matrixkit.model.text import plain

TAIL_BYTES = 256 << 10
# Before the tail, only the surroundings of these are read.
_MARKERS = (
    *(b"(most recent call ", b"terminate called", b"Check failed", b" panicked at "),
    *(b"Segmentation fault", b"AssertionError", b"= FAILURES =", b"= ERRORS =", b": error"),
    b"fatal error",
)
_LONGEST_MARKER = max(map(len, _MARKERS))
_BEFORE, _AFTER = 2 << 10, 32 << 10
# So many of the first such places are kept, and as many of the last.
_MOST_PLACES = 24

Range = tuple[int, int]


def read_pieces(log: Log, start: int, end: int, cancel: threading.Event) -> list[Excerpt]:
    """Read the tail of that part of `log.printed`, and what looks like an error before it."""
    tail_start = max(start, end - TAIL_BYTES)
    places = _marked_places(log.printed(start, tail_start), start, cancel)
    ranges = [(max(start, at - _BEFORE), min(end, at + _AFTER)) for at in _first_and_last(places)]
    pieces = []
    for first, last in _joined([*ranges, (tail_start, end)]):
        cuts = (max(start, first - CONTEXT), first, last, min(end, last + CONTEXT))
        before, text, after = (_text(log, cuts[at], cuts[at + 1]) for at in range(3))
        pieces.append(piece_of(text, before, after))
    return pieces


def piece_of(text: str, before: str = "", after: str = "") -> Excerpt:
    """Make output printable. What is `before` and `after` it only helps to mask it."""
    before, text, after = _printable(before), _printable(text), _printable(after)
    return Excerpt(before + text + after, len(before), len(before) + len(text))


def _printable(text: str) -> str:
    """Strip control characters. A progress bar's carriage returns end lines too."""
    lines = plain(text.replace("\r", "\n")).split("\n")
    return "\n".join(line.rstrip() for line in lines)


def _text(log: Log, start: int, end: int) -> str:
    return b"".join(log.printed(start, end)).decode(errors="replace")


def _marked_places(blocks: Iterable[bytes], start: int, cancel: threading.Event) -> Iterator[int]:
    overlap = b""
    # A marker before this place is well inside the surroundings of an earlier one.
    covered = start
    for block in blocks:
        if cancel.is_set():
            return
        data = overlap + block
        absent: set[int] = set()
        present = [marker for marker in _MARKERS if contains(data, marker, absent)]
        while (at := _find_first(data, present, covered - start)) is not None:
            yield start + at
            covered = start + at + _AFTER // 2
        overlap = data[-_LONGEST_MARKER:]
        start += len(data) - len(overlap)


def _find_first(data: bytes, markers: list[bytes], start: int) -> int | None:
    places = (_find(data, marker, start) for marker in markers)
    return min((at for at in places if at >= 0), default=None)


def _find(data: bytes, marker: bytes, start: int) -> int:
    return data.find(marker, max(0, start))


def _first_and_last(places: Iterable[int]) -> list[int]:
    first: list[int] = []
    last: deque[int] = deque(maxlen=_MOST_PLACES)
    for place in places:
        (first if len(first) < _MOST_PLACES else last).append(place)
    return [*first, *last]


def _joined(ranges: list[Range]) -> list[Range]:
    joined: list[Range] = []
    for start, end in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined

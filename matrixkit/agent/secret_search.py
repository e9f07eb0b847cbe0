"""Finding secrets in output, also where colour codes, line breaks or quoting interrupt them.

A long secret is looked for in a copy of the output without the bytes that such interruptions are
made of. Every step is linear in the size of the output, and most chunks need no copy at all.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

Span = tuple[int, int]

# A secret of this length is also found when it is wrapped. A shorter one would match by chance.
_LONG = 12
_ESCAPE = b"\x1b"
# White space, UTF-16's zeros, quoting, and the bars that frame a panel: |, │ and ┃.
_FILLER = _ESCAPE + b" \t\r\n\0\\'\"|" + "│┃".encode()
# A terminal's code may be cut short by the end of the chunk.
_COLOURS = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*(?:[@-~]|\Z)|\(B?|\][^\x07\x1b\n]{0,2000}\x07?)")
# Wrapped text that was then put through `repr` or JSON.
_WRITTEN_BREAKS = re.compile(rb"\\[nr]")
# The widest line that a secret is followed across, when other text stands beside it.
_WIDEST = 1000


class _View:
    """The data without some of its bytes, and the way back to positions in the data."""

    def __init__(self, data: bytes, codes: Iterable[re.Pattern[bytes]], filler: bytes) -> None:
        self._data, self._codes, self._filler = data, tuple(codes), filler
        for code in self._codes:
            data = code.sub(b"", data)
        self.text = data.translate(None, filler) if len(filler) > 1 or filler in data else data
        self._kept_byte = re.compile(b"[^%s]" % re.escape(filler))
        # The last position that was looked up, in the text and in the data.
        self._cursor = (0, 0)

    @cached_property
    def _blanked(self) -> bytes:
        """The data at its own length, with filler in the place of each code."""
        data = self._data
        for code in self._codes:
            data = code.sub(lambda found: _ESCAPE * len(found[0]), data)
        return data

    def position(self, index: int) -> int:
        """Find where a byte of the text lies in the data. Quickest for rising indexes."""
        if len(self.text) == len(self._data):
            return index
        passed, at = self._cursor if self._cursor[0] <= index else (0, 0)
        while found := self._kept_byte.search(self._blanked, at):
            at = found.start()
            if passed == index:
                break
            step = index - passed
            passed += len(self._blanked[at : at + step].translate(None, self._filler))
            at += step
        self._cursor = (passed, at)
        return at

    def span(self, start: int, end: int) -> Span:
        return self.position(start), self.position(end - 1) + 1


class Search:
    def __init__(self, forms: Iterable[bytes]) -> None:
        self._forms = set(forms)
        stripped = {form: _stripped(form).text for form in self._forms}
        self._short = {form for form in self._forms if len(stripped[form]) < _LONG}
        self._long = {form for form in stripped.values() if len(form) >= _LONG}
        # For when a line ends between a backslash and an `n` that are the secret's own.
        self._long |= {form.translate(None, _FILLER) for form in self._forms - self._short}
        self.shortest = min(map(len, self._short | self._long), default=0)
        self.longest = max(map(len, self._forms), default=0)

    def spans(self, data: bytes) -> list[Span]:
        """Find where secrets lie in the data, in no order. They may overlap."""
        # As they are, too, since a secret's first or last byte may look like a code or filler.
        found = [span for form in _possible(self._forms, data) for span in _all(data, form)]
        if _ESCAPE in data and (forms := _possible(self._short, data)):
            view = _colourless(data)
            found += [view.span(*span) for form in forms for span in _all(view.text, form)]
        if forms := _possible(self._long, data):
            view = _stripped(data)
            begun = _begun(forms, view.text)
            found += [view.span(*span) for form in begun for span in _all(view.text, form)]
            found += _in_columns(data, [f for f in begun if _is_ever_cut(view.text, f)])[0]
        return found

    def undecided_from(self, data: bytes) -> int:
        """Find where the end of the data begins to look like the start of a secret."""
        starts = [len(data)]
        starts += [at for form in self._forms for at in _cut_short(data, form)]
        if self._short and _ESCAPE in data:
            view = _colourless(data)
            starts += [view.position(at) for f in self._short for at in _cut_short(view.text, f)]
        if self._long:
            view = _stripped(data)
            starts += [view.position(at) for f in self._long for at in _cut_short(view.text, f)]
            begun = _begun(self._long, view.text)
            starts += _in_columns(data, [f for f in begun if _is_ever_cut(view.text, f)])[1]
        return min(starts)


def _colourless(data: bytes) -> _View:
    return _View(data, [_COLOURS] if _ESCAPE in data else [], _ESCAPE)


def _stripped(data: bytes) -> _View:
    codes = [
        code for first, code in ((_ESCAPE, _COLOURS), (b"\\", _WRITTEN_BREAKS)) if first in data
    ]
    return _View(data, codes, _FILLER)


def _possible(forms: Iterable[bytes], data: bytes) -> list[bytes]:
    """Keep the forms whose first bytes all occur. A search for one byte is many times quicker."""
    return [form for form in forms if all(byte in data for byte in form[:24])]


def _begun(forms: Collection[bytes], text: bytes) -> list[bytes]:
    """Keep the forms whose start occurs. Many start alike."""
    heads = {form[:_LONG] for form in forms}
    found = {head for head in _possible(heads, text) if head in text}
    return [form for form in forms if form[:_LONG] in found]


def _all(text: bytes, form: bytes) -> Iterator[Span]:
    at = 0
    while (at := text.find(form, at)) >= 0:
        yield at, at + len(form)
        at += len(form)


def _cut_short(text: bytes, form: bytes) -> list[int]:
    """Find the first position from which the rest of the text is a start of the form, if any."""
    at = max(0, len(text) - len(form) + 1)
    while (at := text.find(form[:1], at)) >= 0:
        if form.startswith(text[at:]):
            return [at]
        at += 1
    return []


def _is_ever_cut(text: bytes, form: bytes) -> bool:
    return text.count(form[:_LONG]) > text.count(form)


def _in_columns(data: bytes, forms: list[bytes]) -> tuple[list[Span], list[int]]:
    """Find secrets that are wrapped beside other text, as in a table or after a log's prefix.

    Returns the whole ones, and the starts of those that the data ends too soon to decide.
    """
    whole: list[Span] = []
    undecided: list[int] = []
    if not forms:
        return whole, undecided
    view = _colourless(data)
    for form in forms:
        for start, _ in _all(view.text, form[:_LONG]):
            end = _follow(view.text, start, form)
            if end in (None, len(view.text)):
                undecided.append(view.position(start))
            if end:
                whole.append(view.span(start, end))
    return whole, undecided


def _follow(text: bytes, at: int, rest: bytes) -> int | None:
    """Follow a secret from line to line, to its end. 0 if it breaks off; None if it may go on."""
    while True:
        size = _common_length(rest, text[at : at + len(rest)])
        at, rest = at + size, rest[size:]
        if not rest:
            return at
        if text[at : at + 1].isalnum():
            return 0
        line_start = text.find(b"\n", at, at + _WIDEST) + 1
        line_end = text.find(b"\n", line_start, line_start + _WIDEST) if line_start else -1
        is_open = line_end < 0 and len(text) < (line_start or at) + _WIDEST
        line = text[line_start : line_end if line_end >= 0 else line_start + _WIDEST]
        found = _find_piece(line, rest) if line_start else -1
        if found < 0:
            return None if is_open else 0
        at = line_start + found


def _common_length(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    return next((at for at in range(size) if first[at] != second[at]), size)


def _find_piece(line: bytes, rest: bytes) -> int:
    """Find the rest of a secret in a line. A very short rest must be a word by itself."""
    if len(rest) >= 6:
        return line.find(rest[:6])
    found = re.search(rb"(?<!\S)%s(?!\w)" % re.escape(rest), line)
    return found.start() if found else -1

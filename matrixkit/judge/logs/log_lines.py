"""The lines of a log, each with its writer, and quoting from them with secrets masked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matrixkit.agent.masking import Secrets
from matrixkit.judge.excerpt import Excerpt
from matrixkit.judge.logs.prefixes import Prefixes

_HALF_LINE = 1000
# Of a long quotation, these are kept: its start, and the surroundings of its telling words.
_LONGEST_QUOTE, _HEAD, _LEAD, _END = 300, 110, 70, 160
# It follows the cell's own output, which may have ended in the middle of a line.
PIPE_MESSAGE = re.compile(r"matrixkit: ([^\n]{1,300}, line \d+: a pipe hid [^\n]*)")
# That, and what Ray adds to a line that several workers printed.
_ADDED = re.compile(rf"{PIPE_MESSAGE.pattern}| \[repeated \d+x across cluster\]")


@dataclass(slots=True, eq=False)
class Line:
    """Not masked: show it only through `quote`."""

    index: int
    # Of a very long line, both ends.
    raw: str
    # Without its prefix.
    text: str
    source: str
    rank: int | None
    # Where the whole line lies.
    piece: Excerpt
    start: int
    end: int
    # Whether output before it was left out.
    follows_gap: bool

    @property
    def prefix(self) -> str:
        return self.raw[: len(self.raw) - len(self.text)]

    def quote(self, secrets: Secrets, column: int = 0, focus: int | None = None) -> str:
        """Quote `text` from a column on. A cut keeps the words at `focus`, or else the end."""
        if focus is None and self.end - self._offset(column) > _LONGEST_QUOTE + _HEAD:
            head = self._part(secrets, self._offset(column), _LONGEST_QUOTE - _LEAD)
            return f"{head} {self._part(secrets, self.end - _END, _END)}"
        if focus is None:
            return self._part(secrets, self._offset(column), _LONGEST_QUOTE + _HEAD)
        start, at = self._offset(column), self._offset(max(column, focus))
        if self.end - start <= _LONGEST_QUOTE or at - start <= _HEAD + _LEAD:
            return self._part(secrets, start, _LONGEST_QUOTE)
        head = self._part(secrets, start, _HEAD)
        return f"{head} {self._part(secrets, at - _LEAD, _LONGEST_QUOTE - _HEAD)}"

    def quote_whole(self, secrets: Secrets) -> str:
        return self._part(secrets, self.start, _LONGEST_QUOTE)

    def _part(self, secrets: Secrets, start: int, length: int) -> str:
        end = min(self.end, start + length)
        return secrets.mask_part(self.piece.text, start, end) + ("…" if end < self.end else "")

    def _offset(self, column: int) -> int:
        column += len(self.prefix)
        return self.start + column if column < _HALF_LINE else self.end - (len(self.raw) - column)


def split_lines(pieces: Sequence[Excerpt]) -> list[Line]:
    """Split the pieces into lines, leaving out empty ones."""
    lines: list[Line] = []
    for piece in pieces:
        follows_gap = bool(lines)
        for start, end in _spans(piece):
            raw = _shortened(piece.text[start:end])
            lines.append(Line(0, raw, raw, "", None, piece, start, end, follows_gap))
            follows_gap = False
    prefixes = Prefixes([line.raw for line in lines])
    for line in lines:
        length, line.source, line.rank = prefixes.of(line.raw)
        line.text = line.raw[length:]
    lines = [line for line in lines if line.text or line.follows_gap]
    for index, line in enumerate(lines):
        line.index = index
    return lines


def _spans(piece: Excerpt) -> Iterator[tuple[int, int]]:
    last, repeats = "", 0
    for found in re.compile(r"[^\n]+").finditer(piece.text, piece.start, piece.end):
        repeats = repeats + 1 if found[0] == last else 0
        last = found[0]
        added = _ADDED.search(last) if "a pipe hid" in last or " [repeated " in last else None
        end = found.start() + added.start() if added else found.end()
        # Beyond this, one line said again and again tells nothing new.
        if repeats < 64 and end > found.start():
            yield found.start(), end


def _shortened(line: str) -> str:
    """Keep both ends of a long line, since an error may follow an unfinished progress bar."""
    if len(line) <= 2 * _HALF_LINE:
        return line
    return f"{line[: _HALF_LINE - 1]} {line[-_HALF_LINE:]}"

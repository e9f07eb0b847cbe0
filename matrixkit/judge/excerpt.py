"""A piece of unmasked output that is to be shown, with enough around it to mask it."""

from __future__ import annotations

from typing import NamedTuple

from matrixkit.agent.masking import CONTEXT, Secrets

_WHOLE, _HALF = 280, 130
_AROUND_VALUE = 40


class Excerpt(NamedTuple):
    """The piece is `text[start:end]`. Cut off from the rest, half a secret would not be known."""

    text: str
    start: int
    end: int

    @classmethod
    def of(cls, text: str, start: int, end: int) -> Excerpt:
        offset = max(0, start - CONTEXT)
        return cls(text[offset : end + CONTEXT], start - offset, end - offset)

    @property
    def unmasked(self) -> str:
        return self.text[self.start : self.end]

    def masked(self, secrets: Secrets) -> str:
        return secrets.mask_part(*self)


def around_match(text: str, start: int, end: int) -> list[Excerpt]:
    """The line on which a match starts. Of a long line, the parts where it starts and ends."""
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", start)
    line_end = len(text) if line_end < 0 else line_end
    end = min(end, line_end)
    first = line_start if end - line_start <= _WHOLE else max(line_start, start - 40)
    if end - first <= _WHOLE:
        return [Excerpt.of(text, first, min(line_end, first + 2 * _WHOLE))]
    ending = Excerpt.of(text, end - _HALF, min(line_end, end + _HALF))
    return [Excerpt.of(text, first, first + _HALF), ending]


def line_of_capture(text: str, start: int, end: int) -> list[Excerpt]:
    """The line that holds a value. Of a long line, its start, where the step is, and the value."""
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", start)
    line_end = len(text) if line_end < 0 else line_end
    if min(end, line_end) - line_start <= _HALF + 2 * _AROUND_VALUE:
        return [Excerpt.of(text, line_start, min(line_end, line_start + _WHOLE))]
    before = max(start - _AROUND_VALUE, line_start + _HALF)
    after = min(line_end, start + _AROUND_VALUE)
    head = Excerpt.of(text, line_start, line_start + _HALF)
    return [head, Excerpt.of(text, before, after)] if before < after else [head]


def masked_text(excerpts: list[Excerpt], secrets: Secrets) -> str:
    return " … ".join(excerpt.masked(secrets) for excerpt in excerpts)

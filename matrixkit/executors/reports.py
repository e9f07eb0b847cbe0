"""What a job's supervisor says about it, on a stream apart from the job's own output."""

from __future__ import annotations

from matrixkit.model.text import one_line

_MOST_BYTES = 4096


class Reports:
    """Lines of the form `word` or `word text`."""

    def __init__(self) -> None:
        self._text = b""

    def __str__(self) -> str:
        return one_line(self._text.decode(errors="replace"))

    def add(self, data: bytes | bytearray) -> None:
        self._text = (self._text + data)[-_MOST_BYTES:]

    def get(self, word: str) -> str | None:
        lines = (line.partition(" ") for line in self._text.decode(errors="replace").splitlines())
        return next((text for first, _, text in lines if first == word), None)

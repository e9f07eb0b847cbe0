"""What a job's supervisor says about it, on a stream apart from the job's own output."""

from __future__ import annotations

from collections.abc import Iterable

from matrixkit.model.text import one_line

_MOST_BYTES = 1 << 20


class Reports:
    """Lines of the form `word` or `word text`."""

    def __init__(self) -> None:
        self._text = b""

    def __str__(self) -> str:
        return one_line(self._text[-4096:].decode(errors="replace"))

    @property
    def lines(self) -> list[str]:
        return self._text.decode(errors="replace").splitlines()

    def add(self, data: bytes | bytearray) -> None:
        self._text = (self._text + data)[-_MOST_BYTES:]

    def get(self, word: str) -> str | None:
        lines = (line.partition(" ") for line in self.lines)
        return next((text for first, _, text in lines if first == word), None)


def warnings_in(lines: Iterable[str]) -> list[str]:
    return [line.removeprefix("warning ") for line in lines if line.startswith("warning ")]

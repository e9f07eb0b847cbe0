"""What a job's supervisor says about it, on a stream apart from the job's own output."""

from __future__ import annotations

import re
from collections.abc import Iterable

from matrixkit.agent.timestamps import Timestamps
from matrixkit.model.text import one_line

_MOST_BYTES = 1 << 20
_TIMESTAMP = re.compile(rb"^(clock|ended) (\d+(?:\.\d+)?)\n", re.MULTILINE)


class Reports:
    """Lines of the form `word` or `word text`."""

    def __init__(self) -> None:
        self._text = b""
        # From the lines `clock SECONDS` and `ended SECONDS`, which are not kept.
        self.timestamps = Timestamps()

    def __str__(self) -> str:
        return one_line(self._text[-4096:].decode(errors="replace"))

    @property
    def lines(self) -> list[str]:
        return self._text.decode(errors="replace").splitlines()

    def add(self, data: bytes | bytearray) -> None:
        if found := _TIMESTAMP.findall(data):
            is_end = found[-1][0] == b"ended"
            self.timestamps.add([float(seconds) for _, seconds in found], is_end=is_end)
            data = _TIMESTAMP.sub(b"", data)
        self._text = (self._text + data)[-_MOST_BYTES:]

    def get(self, word: str) -> str | None:
        lines = (line.partition(" ") for line in self.lines)
        return next((text for first, _, text in lines if first == word), None)


def warnings_in(lines: Iterable[str]) -> list[str]:
    return [line.removeprefix("warning ") for line in lines if line.startswith("warning ")]

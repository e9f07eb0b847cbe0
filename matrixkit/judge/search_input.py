"""The text that users' patterns are matched with."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

from matrixkit.model.text import without_colour

# The next block may complete a colour code, or turn a carriage return into CRLF.
_UNFINISHED = re.compile(r"\r?(?:\x1b[^\n\r]*)?\Z")


def output_texts(blocks: Iterable[bytes]) -> Iterator[str]:
    """The output without colour codes, and with every line ended by a line feed."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    rest = ""
    for data in blocks:
        text = rest + decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - 256))
        assert unfinished
        rest = unfinished[0]
        yield _normalised(text[: unfinished.start()])
    yield _normalised(rest + decoder.decode(b"", final=True))


def _normalised(text: str) -> str:
    return without_colour(text).replace("\r\n", "\n").replace("\r", "\n")

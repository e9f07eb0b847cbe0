"""The text that users' patterns are matched with."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

from matrixkit.model.text import without_colour

# The next block may complete a colour code.
_UNFINISHED = re.compile(r"(?:\x1b[^\n\r]*)?\Z")


def output_texts(blocks: Iterable[bytes]) -> Iterator[str]:
    """The output without colour codes, and with every line ended by a line feed."""
    follows_return = False
    for text in filter(None, _colourless_texts(blocks)):
        # A carriage return ends its line at once, as a progress bar may print nothing after it.
        new = text.removeprefix("\n") if follows_return else text
        follows_return = text.endswith("\r")
        yield new.replace("\r\n", "\n").replace("\r", "\n")


def _colourless_texts(blocks: Iterable[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    rest = ""
    for data in blocks:
        text = rest + decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - 256))
        assert unfinished
        rest = unfinished[0]
        yield without_colour(text[: unfinished.start()])
    yield without_colour(rest + decoder.decode(b"", final=True))

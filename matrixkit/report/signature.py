"""What is left of an error's message without the parts that vary from one case to the next."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONGEST_MESSAGE = 400
_VARYING = re.compile(
    r"""
    /(?:tmp|var/folders|dev/shm)/[^\s'"]*            # a temporary file
    | \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}  # a UUID
    | \b0x[0-9a-f]+                                  # an address
    | \b(?=[a-f]*\d)[0-9a-f]{7,}\b                   # a hash
    | [-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\b(?:nan|inf)\b)(?:\ ?[kmgt]i?b\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Shapes and tensors differ in length too, and long ones are printed with gaps.
_SERIES = re.compile(r"#(?:[\s,.\[\]]*#)*,?")
_WORD = re.compile(r"\w+")


def signature(message: str, parameters: Iterable[str] = ()) -> str:
    """Blank out numbers, addresses and the words of these parameters."""
    words = {word for parameter in parameters for word in _WORD.findall(parameter)}
    text = message[:_LONGEST_MESSAGE]
    if names := {word for word in words if not word[0].isdigit()}:
        text = _WORD.sub(lambda word: "#" if word[0] in names else word[0], text)
    return _SERIES.sub("#", _VARYING.sub("#", " ".join(text.split())))

"""The end of a job's output, as lines to show."""

from __future__ import annotations

import re

from matrixkit.model.text import plain

_LONGEST_LINE = 2000


def lines_of(text: str) -> list[str]:
    """Split output into printable lines. A progress bar's carriage returns end lines too."""
    lines = (plain(line[:_LONGEST_LINE]).rstrip() for line in re.split(r"[\r\n]+", text))
    return [line for line in lines if line]

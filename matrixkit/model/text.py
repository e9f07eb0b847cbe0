"""Small conversions to text that people read."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[@-_])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def without_colour(text: str) -> str:
    return _ESCAPES.sub("", text)


def plain(text: str) -> str:
    """Remove colour codes and control characters, other than tabs and line feeds."""
    return _UNPRINTABLE.sub("", without_colour(text))


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(plain(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest}s" if rest else f"{minutes}m"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes}m" if minutes else f"{hours}h"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], most: int, shown: Callable[[str], str] = plain) -> str:
    """List the first names, as in `a, b and 3 more`."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


def utc_day(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).date().isoformat()


def digest(*parts: object) -> str:
    """Make a stable name for the given strings, numbers and tuples or lists of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_name(text: str) -> str:
    """Make a readable name that is safe and distinct on any file system."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[-60:]
    return f"{readable}-{digest(text)[:10]}".lstrip("-")

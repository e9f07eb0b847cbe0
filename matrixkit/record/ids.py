"""Run ids. They sort in the order in which a project's runs were made."""

from __future__ import annotations

import calendar
import re
import secrets
import time
from collections.abc import Iterable

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_SECOND = "%Y%m%d-%H%M%S"
# Three hexadecimal digits hold the fraction of a second, and three more are random.
_TICKS_PER_SECOND = 0x1000


def new_run_id(now: float, after: Iterable[str] = ()) -> str:
    """Return an id for the time `now`, or just past the latest of `after` if that is later."""
    ticks = int(now * _TICKS_PER_SECOND)
    latest = max(filter(RUN_ID.fullmatch, after), default="")
    if latest[:-3] >= _time_part(ticks):
        ticks = _ticks(latest) + 1
    return _time_part(ticks) + secrets.token_hex(2)[:3]


def _time_part(ticks: int) -> str:
    seconds, fraction = divmod(ticks, _TICKS_PER_SECOND)
    return f"{time.strftime(_SECOND, time.gmtime(seconds))}-{fraction:03x}"


def _ticks(run_id: str) -> int:
    second, _, rest = run_id.rpartition("-")
    try:
        seconds = calendar.timegm(time.strptime(second, _SECOND))
    except ValueError:
        # Someone has given a folder a name that only looks like an id.
        return int(time.time() * _TICKS_PER_SECOND)
    return seconds * _TICKS_PER_SECOND + int(rest[:3], 16)

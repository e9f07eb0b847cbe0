"""Sparing Python's collector the work that would free nothing."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_NEW_OBJECTS = 50_000


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector while making many objects that all stay. Main thread only."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Or the next collection would look through them all.
        gc.freeze()
        if was_enabled:
            gc.enable()


@cache
def collect_less_often() -> None:
    """For a process that runs cells. Most of what it makes, such as modules, stays to its end."""
    gc.set_threshold(_NEW_OBJECTS)
    # Python's last collections would search all of it.
    atexit.register(gc.freeze)

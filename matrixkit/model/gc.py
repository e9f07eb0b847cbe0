"""Sparing Python's collector the work that would free nothing."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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

"""Waiting that ends when the run is stopped."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from matrixkit.model.errors import StoppedError


@contextmanager
def holding(lock: threading.Lock, cancel: threading.Event) -> Iterator[None]:
    """Take the lock. Raises StoppedError if `cancel` is set during the wait."""
    while not lock.acquire(timeout=0.05):
        if cancel.is_set():
            raise StoppedError
    try:
        yield
    finally:
        lock.release()

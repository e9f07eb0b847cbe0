"""Jobs that may still be at work although their launch is over, and so may hold devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Tries to end the job, and says whether it is known to be gone. It may block.
Orphan = Callable[[], bool]

_found: ContextVar[list[Orphan]] = ContextVar("orphans")


@contextmanager
def collected_in(found: list[Orphan]) -> Iterator[None]:
    """For the holder of a lease: adds to `found` those that this thread's launches leave."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)


def report(orphan: Orphan) -> None:
    _found.get([]).append(orphan)

"""Daemon threads with results. Unlike a thread pool's, a hung one cannot keep the process alive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start the work on a thread of its own."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def parallel_map(items: Iterable[T], work: Callable[[T], R]) -> list[R]:
    """Do the work for all items at once. The first error is raised once all have ended."""
    futures = [in_thread(partial(work, item)) for item in items]
    wait(futures)
    return [future.result() for future in futures]

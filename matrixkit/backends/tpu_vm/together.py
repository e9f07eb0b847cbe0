"""Doing one thing for every worker at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each_of(items: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """The first error is raised once all have ended.

    On daemon threads, unlike an executor's, so that a hung worker cannot keep the process alive.
    """
    futures: list[Future[R]] = [Future() for _ in items]

    def run(item: T, future: Future[R]) -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    for pair in zip(items, futures, strict=True):
        threading.Thread(target=run, args=pair, daemon=True).start()
    wait(futures)
    return [future.result() for future in futures]

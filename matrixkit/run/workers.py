"""Threads for work that blocks. What they find is handled on the scheduler's own thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import TypeVar

from matrixkit.agent.threads import in_thread
from matrixkit.model.errors import StoppedError

T = TypeVar("T")
TICK = 0.05


def until_stopped(work: Callable[[], T], stop: threading.Event, grace: float) -> T:
    """Wait for the work, but no longer than `grace` seconds once `stop` is set."""
    future = in_thread(work)
    while not future.done() and not stop.is_set():
        wait([future], TICK)
    if not wait([future], grace).done:
        raise StoppedError
    return future.result()


class Workers:
    def __init__(self) -> None:
        # SimpleQueue.get waits for ever if a signal's handler outlasts its time limit.
        self._mail: Queue[Callable[[], None]] = Queue()
        self.active = 0

    def start(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        def finished(future: Future[T]) -> None:
            self.active -= 1
            then(future)

        self.active += 1
        in_thread(work).add_done_callback(lambda future: self.post(partial(finished, future)))

    def post(self, message: Callable[[], None]) -> None:
        """From any thread."""
        self._mail.put(message)

    def handle_mail(self) -> None:
        """Wait a tick for a message, then handle all that have come."""
        deadline = time.monotonic() + TICK
        with suppress(Empty):
            self._mail.get(timeout=TICK)()
            while time.monotonic() < deadline + TICK:
                self._mail.get_nowait()()

"""Threads for work that blocks. What they find is handled on the scheduler's own thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import Any, TypeVar

from matrixkit.agent.threads import in_thread
from matrixkit.model.errors import MatrixkitError, StoppedError

T = TypeVar("T")
TICK = 0.05


def report_crash(error: BaseException) -> None:
    """Hand a bug to the process's crash handler, as if it had ended this thread."""
    raised = (type(error), error, error.__traceback__, threading.current_thread())
    threading.excepthook(threading.ExceptHookArgs(raised))


def in_worker(work: Callable[[], T]) -> Future[T]:
    """Run the work on a thread. A bug in it is reported even if nobody reads the future."""

    def run() -> T:
        try:
            return work()
        except (MatrixkitError, StoppedError, OSError):
            raise
        except Exception as error:
            report_crash(error)
            raise

    return in_thread(run)


def until_stopped(work: Callable[[], T], stop: threading.Event, grace: float) -> T:
    """Wait for the work, but no longer than `grace` seconds once `stop` is set."""
    future = in_worker(work)
    while not future.done() and not stop.is_set():
        wait([future], TICK)
    if not wait([future], grace).done:
        raise StoppedError
    return future.result()


class Workers:
    def __init__(self) -> None:
        # SimpleQueue.get waits for ever if a signal's handler outlasts its time limit.
        self._messages: Queue[Callable[[], None]] = Queue()
        self._unfinished: set[Future[Any]] = set()

    @property
    def active(self) -> int:
        return len(self._unfinished)

    def start(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        def finished(future: Future[T]) -> None:
            self._unfinished.remove(future)
            then(future)

        future = in_worker(work)
        self._unfinished.add(future)
        future.add_done_callback(lambda future: self.post(partial(finished, future)))

    def join(self, seconds: float) -> None:
        """Wait for the threads to end, without handling what they found."""
        wait(self._unfinished, seconds)

    def post(self, message: Callable[[], None]) -> None:
        """From any thread."""
        self._messages.put(message)

    def handle_messages(self) -> None:
        """Wait a tick for a message, then handle all that have come."""
        deadline = time.monotonic() + TICK
        with suppress(Empty):
            self._messages.get(timeout=TICK)()
            while time.monotonic() < deadline + TICK:
                self._messages.get_nowait()()

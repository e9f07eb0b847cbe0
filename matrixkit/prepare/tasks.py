"""Pulls, builds and set-up steps as the user sees them: each has a title and a log."""

from __future__ import annotations

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from matrixkit.agent.log import Log
from matrixkit.executors.protocol import Task
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, MatrixkitError, PreemptedError, StoppedError
from matrixkit.model.events import ChoreStarted, Emit, Note, TaskFinished, TaskProgress, TaskStarted
from matrixkit.model.result import SetupError
from matrixkit.model.text import duration
from matrixkit.record.writer import RecordWriter

T = TypeVar("T")


def backoff(earlier_retries: int) -> float:
    """The seconds to wait before a retry, before `jitter`."""
    return float(min(60, 2 * 2**earlier_retries))


def jitter() -> float:
    """A random factor, so that cells that failed together do not all come back at once."""
    return random.uniform(0.9, 1.1)


class Tasks:
    def __init__(self, record: RecordWriter, emit: Emit, cancel: threading.Event) -> None:
        self._record = record
        self._emit = emit
        self.cancel = cancel
        self._chore_keys = itertools.count()

    def note(self, text: str) -> None:
        """Say it now, and again in the summary."""
        if text not in self._record.notes:
            self._record.notes.append(text)
            self._emit(Note(self._record.hidden.mask_text(text)))

    @contextmanager
    def start(self, title: str) -> Iterator[Task]:
        hidden = self._record.hidden
        name = self._record.setup_log(title)
        path = self._record.folder / name

        def progress(text: str) -> None:
            self._emit(TaskProgress(path, hidden.mask_text(text)))

        self._emit(TaskStarted(hidden.mask_text(title), path))
        ok = False
        try:
            with file_errors(), Log(path, hidden) as log:
                yield Task(log, progress, self.cancel)
            ok = True
        except MatrixkitError as error:
            error.log = name if path.exists() else None
            raise
        finally:
            self._emit(TaskFinished(path, ok))

    @contextmanager
    def chore(self, title: str) -> Iterator[Callable[[str], None]]:
        """Show work that has no log, if it takes long. Yields a function to say how far it is."""
        key = next(self._chore_keys)
        self._emit(ChoreStarted(key, self._record.hidden.mask_text(title)))
        ok = False
        try:
            yield lambda text: self._emit(TaskProgress(key, self._record.hidden.mask_text(text)))
            ok = True
        finally:
            self._emit(TaskFinished(key, ok))

    def with_retries(self, work: Callable[[], T], most: int) -> T:
        for retries in range(most):
            try:
                with file_errors():
                    return work()
            except (MachineError, SetupError) as error:
                if not error.transient or isinstance(error, PreemptedError):
                    raise
                pause = backoff(retries) * jitter()
                self.note(f"{error.problem}; trying again in {duration(pause)}")
                if self.cancel.wait(pause):
                    raise StoppedError from None
        with file_errors():
            return work()

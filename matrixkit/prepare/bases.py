"""Executors and base images, each found once for a machine and a run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from matrixkit.backends.protocol import Machine
from matrixkit.config.lock import Lock
from matrixkit.executors import downloads
from matrixkit.executors.file_times import CACHE_BUSY
from matrixkit.executors.protocol import Executor, Snapshot
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import LeftoverError, MachineError, MatrixkitError
from matrixkit.model.settings import Settings
from matrixkit.prepare import pins
from matrixkit.prepare.build_failures import judged
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.frozen import Files

T = TypeVar("T")


class Once:
    """Does each piece of work once, however many threads ask."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._results: dict[Hashable, Any] = {}
        self._errors: dict[Hashable, MatrixkitError] = {}

    def get(self, key: Hashable, work: Callable[[], T], conditions: Hashable = None) -> T:
        """All who ask share the result. They share an error only under the same `conditions`."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                if (key, conditions) in self._errors:
                    raise self._errors[key, conditions]
                try:
                    self._results[key] = work()
                except MatrixkitError as error:
                    self._errors[key, conditions] = error
                    raise
        result: T = self._results[key]
        return result

    def peek(self, key: Hashable) -> Any:
        return self._results.get(key)


class Bases:
    def __init__(
        self,
        machine: Machine,
        tasks: Tasks,
        lock: Lock,
        *,
        fresh: bool,
        clear: tuple[str, ...],
    ) -> None:
        self._machine = machine
        self._tasks = tasks
        self._lock = lock
        self._fresh = fresh
        self._clear = clear
        self._once = Once()
        self.opened: list[Executor] = []

    def executor(self, settings: Settings) -> Executor:
        return self._once.get(settings.in_container, partial(self._open, settings.in_container))

    def base(self, settings: Settings, source: Files) -> Snapshot:
        """Raises UnavailableError where the engine or the image does not exist here."""
        key = (settings.image_source, None if settings.in_container else settings.python)
        network = settings.network if settings.build else None
        return self._once.get(key, partial(self._resolve, settings, source), conditions=network)

    def _open(self, containers: bool) -> Executor:
        with self._tasks.chore(f"connect to {self._machine.name}"):
            executor = self._machine.executor(containers=containers)
        self.opened.append(executor)
        with file_errors(), self._tasks.chore(f"check {self._machine.name} for leftovers"):
            try:
                if removed := executor.clean("dead_runs"):
                    self._tasks.note(f"removed what killed runs left: {', '.join(removed)}")
            except LeftoverError as error:
                # Its devices stay withheld, so other cells can run.
                self._tasks.note(f"warning: {error.problem}; {error.fix}")
            if downloads.NAME in self._clear:
                self._clear_downloads(executor)
            for name in self._clear:
                self._clear_cache(executor, name)
        return executor

    def _clear_cache(self, executor: Executor, name: str) -> None:
        try:
            spared = executor.clear_cache(name)
        except MachineError as error:
            if error.cause != CACHE_BUSY:
                raise
            self._tasks.note(f"warning: {error.problem}")
            return
        for folder in spared:
            self._tasks.note(
                f"--clear-cache {name}: {folder} is not matrixkit's; empty it yourself"
            )

    def _clear_downloads(self, executor: Executor) -> None:
        if not executor.clean("downloads"):
            self._tasks.note(
                f"--clear-cache {downloads.NAME}: there are none, or another run is using them"
            )

    def _resolve(self, settings: Settings, source: Files) -> Snapshot:
        executor = self.executor(settings)
        pinned = pins.with_pins(settings, source, self._lock)
        work = partial(executor.base, *pinned, self._tasks.start, fresh=self._fresh)
        base = self._tasks.with_retries(partial(judged, work), settings.infra_retries)
        for reference in pins.floating(settings, source, base, self._lock):
            self._tasks.note(f"warning: the tag {reference} can move; pin it with 'matrixkit lock'")
        return base

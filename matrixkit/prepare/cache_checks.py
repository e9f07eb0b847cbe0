"""Launching jobs whose caches may be in use, or may no longer hold what set-up built in them."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from matrixkit.executors.file_times import (
    CACHE_BUSY,
    STEP_OUTDATED,
    Inputs,
    step_outdated,
    with_ledgers,
)
from matrixkit.executors.protocol import Job, Running, Site, Snapshot
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.frozen import Files

# Another cell may use the cache between a step that was run again and its cell.
_MOST_RENEWALS = 8


@dataclass(frozen=True)
class Built:
    """A recipe's snapshot at one site."""

    snapshot: Snapshot
    overlay: Files | None
    inputs: Inputs


@contextmanager
def launch_when_free(site: Site, job: Job, inputs: Inputs, tasks: Tasks) -> Iterator[Running]:
    if with_ledgers(job.settings.caches):
        job = replace(job, inputs=inputs)
    with ExitStack() as stack:
        while True:
            try:
                running = stack.enter_context(site.launch(job))
                break
            except MachineError as error:
                if error.cause != CACHE_BUSY:
                    raise
                if error.fix:
                    tasks.note(f"waiting, because {error.problem}; {error.fix}")
            if tasks.cancel.wait(random.uniform(0.2, 1.0)):
                raise StoppedError
        yield running


class RenewingSite:
    """A site as a recipe's cells see it. It runs set-up again where a cell's caches need that."""

    def __init__(
        self, site: Site, built: Built, renew: Callable[[str, Job], Built], tasks: Tasks
    ) -> None:
        """`renew` builds again from the step of that name on, with what the job has leased."""
        self._site, self._built, self._renew, self._tasks = site, built, renew, tasks
        self.name, self.shared = site.name, site.shared
        self._renewing = threading.Lock()

    def try_hold(self) -> bool:
        return self._site.try_hold()

    def release(self) -> None:
        self._site.release()

    def find(self, key: str, parent: Snapshot) -> Snapshot | None:
        return self._site.find(key, parent)

    def touch(self, snapshot: Snapshot) -> None:
        self._site.touch(snapshot)

    @contextmanager
    def launch(self, job: Job) -> Iterator[Running]:
        with ExitStack() as stack:
            yield self._start(stack, job)

    def _start(self, stack: ExitStack, job: Job) -> Running:
        renewals = 0
        while True:
            with self._renewing:
                built = self._built
            job = replace(job, snapshot=built.snapshot, files=built.overlay)
            job = replace(job, follows_step=bool(built.inputs.steps))
            try:
                launching = launch_when_free(self._site, job, built.inputs, self._tasks)
                return stack.enter_context(launching)
            except MachineError as error:
                renewals += 1
                if error.cause != STEP_OUTDATED or renewals > _MOST_RENEWALS:
                    raise
                names = (name for name, _ in built.inputs.steps)
                outdated = next(n for n in names if step_outdated(n).problem == error.problem)
            with self._renewing:
                if self._built is built:
                    self._tasks.note(
                        "set-up runs again, because a cache may not hold what it built"
                    )
                    self._built = self._renew(outdated, job)

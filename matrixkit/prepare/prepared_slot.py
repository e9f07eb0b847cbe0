"""Opening jobs whose caches may be in use, or may no longer hold what set-up built in them."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from msgspec import Struct

from matrixkit.executors.file_times import (
    CACHE_BUSY,
    Inputs,
    StepOutdatedError,
    tracked_caches,
)
from matrixkit.executors.protocol import Executor, Job, Sandbox, Slot, Snapshot
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.frozen import Files

# Another cell may use the cache between a step that was run again and its cell.
_MOST_REBUILDS = 8


class Built(Struct, frozen=True):
    """A recipe's snapshot in one slot."""

    snapshot: Snapshot
    # What the snapshot lacks of the source, and each attempt has laid on.
    overlay: Files | None
    inputs: Inputs


@contextmanager
def open_when_caches_are_free(
    executor: Executor, slot: Slot, job: Job, inputs: Inputs, tasks: Tasks
) -> Iterator[Sandbox]:
    if tracked_caches(job.settings.caches):
        job = replace(job, inputs=inputs)
    with ExitStack() as stack:
        while True:
            try:
                sandbox = stack.enter_context(executor.open(slot, job))
                break
            except MachineError as error:
                if error.cause != CACHE_BUSY:
                    raise
                if error.fix:
                    tasks.note(f"waiting, because {error.problem}; {error.fix}")
            if tasks.cancel.wait(random.uniform(0.2, 1.0)):
                raise StoppedError
        yield sandbox


class PreparedSlot:
    """A slot that has a recipe's snapshot, so that its cells can run there."""

    def __init__(
        self,
        executor: Executor,
        slot: Slot,
        built: Built,
        rebuild: Callable[[str, Job], Built],
        tasks: Tasks,
    ) -> None:
        """`rebuild` runs set-up again from the step of that name on, in the job's allocation."""
        self.executor = executor
        self.slot = slot
        self.snapshot = built.snapshot
        self._built = built
        self._rebuild = rebuild
        self._tasks = tasks
        self._rebuilding = threading.Lock()

    @contextmanager
    def open(self, job: Job) -> Iterator[Sandbox]:
        """Start a cell's job. Set-up runs again first, if the cell's caches need that."""
        with ExitStack() as stack:
            yield self._start(stack, job)

    def _start(self, stack: ExitStack, job: Job) -> Sandbox:
        rebuilds = 0
        while True:
            with self._rebuilding:
                built = self._built
            follows_step = bool(built.inputs.steps)
            job = replace(
                job, snapshot=built.snapshot, files=built.overlay, follows_step=follows_step
            )
            try:
                return stack.enter_context(
                    open_when_caches_are_free(
                        self.executor, self.slot, job, built.inputs, self._tasks
                    )
                )
            except StepOutdatedError as error:
                rebuilds += 1
                if rebuilds > _MOST_REBUILDS:
                    raise
                outdated = error.step
            with self._rebuilding:
                if self._built is built:
                    self._tasks.note(
                        "set-up runs again, because a cache may not hold what it built"
                    )
                    self._built = self._rebuild(outdated, job)

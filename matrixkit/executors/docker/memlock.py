"""Starting a job again without unlimited locked memory, where the engine cannot grant that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from matrixkit.executors.docker.engine import Engine, MemlockError
from matrixkit.executors.protocol import Job, Sandbox

_WARNING = (
    "warning: the engine may not give containers unlimited locked memory, so cells run with its "
    "own limit; if NCCL or libtpu then cannot pin memory, start it with LimitMEMLOCK=infinity"
)


@contextmanager
def launch(
    engine: Engine, start: Callable[[Job], AbstractContextManager[Sandbox]], job: Job
) -> Iterator[Sandbox]:
    """Only a start shows whether the engine can, and a container's limits cannot be changed."""
    with ExitStack() as stack:
        try:
            sandbox = stack.enter_context(start(job))
        except MemlockError:
            if not job.attachment.lock_memory:
                raise
            engine.refuses_memlock = True
            # This fails too if the job's own settings ask for the limit.
            sandbox = stack.enter_context(start(job))
            engine.note(_WARNING)
        yield sandbox

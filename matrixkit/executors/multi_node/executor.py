"""Opening one job on several workers. Every back end that has workers comes through here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import TypeVar

from matrixkit.agent.threads import in_thread
from matrixkit.executors.multi_node.nodes import SELF_REPORTING, Nodes, first_fault
from matrixkit.executors.multi_node.sandbox import MultiNodeSandbox
from matrixkit.executors.multi_node.start_gate import StartGate
from matrixkit.executors.protocol import Attachment, Job, Sandbox, Snapshot
from matrixkit.model.workers import worker_variables

T = TypeVar("T")


@dataclass(frozen=True)
class PerWorkerAttachment(Attachment):
    workers: tuple[Attachment, ...] = ()
    # The address and port at which the others reach the first worker.
    master: tuple[str, int] | None = None


@contextmanager
def open_on_workers(
    job: Job,
    workers: int,
    open_on: Callable[[int, Job], AbstractContextManager[Sandbox]],
    nodes: Nodes = SELF_REPORTING,
    combine: Callable[[Sequence[Snapshot]], Snapshot] = itemgetter(0),
) -> Iterator[Sandbox]:
    """Open the job on every worker, as one sandbox. `open_on` gets each worker's job.

    It may start that job's script at once: a gate holds each back until all can start.
    """
    master = job.attachment.master if isinstance(job.attachment, PerWorkerAttachment) else None
    gate = None
    if job.script and workers > 1:
        gate = StartGate(workers, master[0] if master else "")
        job = replace(job, script=gate.guarding(job.script))
    stacks = [ExitStack() for _ in range(workers)]

    def open_one(worker: int) -> Sandbox:
        # These come last, so that `env` cannot make the workers disagree.
        env = {**job.env, **worker_variables(worker, workers, master)}
        own = replace(job, env=env, attachment=attachment_of(worker, job.attachment))
        return stacks[worker].enter_context(open_on(worker, own))

    try:
        with nodes.detecting_loss():
            sandboxes = _on_each(workers, open_one)
        yield MultiNodeSandbox(sandboxes, nodes, combine, gate)
    finally:
        with nodes.detecting_loss():
            _on_each(workers, lambda worker: stacks[worker].close())


def attachment_of(worker: int, attachment: Attachment) -> Attachment:
    return attachment.workers[worker] if isinstance(attachment, PerWorkerAttachment) else attachment


def _on_each(workers: int, work: Callable[[int], T]) -> list[T]:
    """Do the work for all workers at once. An error is raised once all have ended."""
    # In the caller's context, which is where a sandbox reports what it could not end.
    futures = [in_thread(partial(copy_context().run, work, worker)) for worker in range(workers)]
    wait(futures)
    errors = {worker: error for worker, each in enumerate(futures) if (error := each.exception())}
    if errors:
        raise first_fault(errors, workers)
    return [each.result() for each in futures]

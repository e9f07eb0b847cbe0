"""The machines that workers run on, and how the faults of one worker are told."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from matrixkit.model.errors import MachineError


class Nodes(Protocol):
    """The workers' machines, which their provider may take away."""

    def raise_if_lost(self) -> None:
        """Raise a MachineError if they have been taken away."""
        return

    def detecting_loss(self) -> AbstractContextManager[None]:
        """If the block fails and they have been taken away, raise that error instead."""
        return nullcontext()


class _SelfReportingNodes(Nodes):
    pass


# For a back end whose sandboxes themselves raise the right error when they are lost.
SELF_REPORTING = _SelfReportingNodes()


class WorkerError(MachineError):
    """A fault that struck one worker of several."""

    def __init__(self, worker: int, error: MachineError) -> None:
        problem = f"worker {worker}: {error.problem}"
        super().__init__(problem, error.fix, cause=error.cause, transient=error.transient)
        self.worker = worker


def first_fault(errors: dict[int, BaseException], workers: int) -> BaseException:
    """Take the first of the workers' errors. It names that worker, unless all have one."""
    worker, error = next(iter(errors.items()))
    # Callers act on the subclasses, so those stay as they are.
    if len(errors) < workers and type(error) is MachineError:
        return WorkerError(worker, error)
    return error

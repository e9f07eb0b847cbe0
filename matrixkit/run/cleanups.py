"""Cleaning up after a run. That never decides the verdict, so a failure is only a warning."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MatrixkitError
from matrixkit.run.context import RunContext
from matrixkit.run.workers import in_worker

CLEANUP_SECONDS = 10.0
# Work under way, each with the words for what it removes.
Cleanups = Mapping[Future[Any], str]


def start_removing_jobs(context: RunContext) -> Cleanups:
    cleanups = {}
    for machine_state in context.machine_states.values():
        for executor in machine_state.bases.opened:
            cleanup = in_worker(partial(executor.clean, "this_run"))
            cleanups[cleanup] = f"what this run's jobs left on {machine_state.machine.name}"
    return cleanups


def start_closing_machines(context: RunContext) -> Cleanups:
    return {in_worker(context.backends.close): "this run's leases, connections and batch jobs"}


def warn_unless_done(cleanups: Cleanups, note: Callable[[str], None]) -> None:
    for cleanup, what in cleanups.items():
        with warning_if_left(what, note):
            if not cleanup.done():
                raise MatrixkitError("the clean-up did not end in time")
            # A bug has gone to the crash handler, and must not keep the record from ending.
            if isinstance(cleanup.exception(), MatrixkitError | OSError):
                cleanup.result()


@contextmanager
def warning_if_left(what: str, note: Callable[[str], None]) -> Iterator[None]:
    try:
        with file_errors():
            yield
    except MatrixkitError as error:
        note(f"warning: could not remove {what}: {error.problem}; run 'matrixkit clean' later")

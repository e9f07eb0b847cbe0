"""Keeping devices from the next job until the container that had them is known to be gone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from matrixkit.backends.protocol import Machine
from matrixkit.backends.resources import Resources
from matrixkit.executors.strays import Stray
from matrixkit.run.workers import in_worker

_ASK_EVERY = 1.0


class _Inquiry:
    """Asks on another thread, again and again, until the answer is yes. An error is a no."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask = ask
        self._asked_at = time.monotonic()
        self._answer: Future[bool] = in_worker(ask)
        self.has_failed = False

    def is_settled(self) -> bool:
        if not self._answer.done():
            return False
        if self._answer.exception() is None and self._answer.result():
            return True
        self.has_failed = True
        if time.monotonic() - self._asked_at >= _ASK_EVERY:
            self._asked_at = time.monotonic()
            self._answer = in_worker(self._ask)
        return False


class Withholding:
    """For one machine. Use it from the scheduler's thread."""

    def __init__(self, machine: Machine, note: Callable[[str], None]) -> None:
        self._machine = machine
        self._leases = machine.leases
        self._note = note
        self._numbers = itertools.count(1)
        # By the name of this run's lease, and by the token of a dead run.
        self._own: dict[str, _Inquiry] = {}
        self._dead_runs: dict[str, _Inquiry] = {}

    def release(self, name: str, resources: Resources, strays: Sequence[Stray]) -> None:
        """Give up a job's lease: now, or once the `strays` that it left are gone."""
        if not strays or not resources.names:
            self._leases.release(name)
            return
        # Under another name, since a retry asks for a lease of its own.
        kept = f"lost container {next(self._numbers)} of {name}"
        self._leases.withhold(name, kept)
        self._own[kept] = _Inquiry(partial(_all_gone, strays))
        self._note(
            f"warning: the container of {name} could not be removed; "
            "what it leased is withheld until it is known to be gone"
        )

    def advance(self) -> None:
        for kept, inquiry in list(self._own.items()):
            if inquiry.is_settled():
                del self._own[kept]
                self._leases.release(kept)
        # A container that is paused, or whose engine is down, outlives a killed run's grace.
        for token in list(self._leases.unswept):
            if token not in self._dead_runs:
                self._dead_runs[token] = _Inquiry(self._sweep)
            if self._dead_runs[token].is_settled():
                self._leases.swept([token])
            elif self._dead_runs[token].has_failed:
                self._leases.swept([token], answered=False)

    def _sweep(self) -> bool:
        self._machine.open_executor(containers=True).sweep()
        return True


def _all_gone(strays: Sequence[Stray]) -> bool:
    return all(is_gone() for is_gone in strays)

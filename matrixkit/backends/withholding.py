"""Keeping devices from the next job until the container that had them is known to be gone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from matrixkit.agent.threads import in_thread
from matrixkit.executors.running import Orphan, file_errors
from matrixkit.model.errors import MatrixkitError, StoppedError

_ASK_EVERY = 1.0


class _RepeatedCheck:
    """Asks on another thread, again and again, until the answer is yes. An error is a no."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask = ask
        self._asked_at = time.monotonic()
        self._answer: Future[bool] = in_thread(ask)
        self.has_failed = False

    def has_passed(self) -> bool:
        if not self._answer.done():
            return False
        with suppress(MatrixkitError, StoppedError, OSError):
            if self._answer.result():
                return True
        self.has_failed = True
        if time.monotonic() - self._asked_at >= _ASK_EVERY:
            self._asked_at = time.monotonic()
            self._answer = in_thread(self._ask)
        return False


class Withholding:
    """Tracks the containers that may outlive their jobs: this run's, and those of dead runs."""

    def __init__(self, clean_dead_runs: Callable[[], None], note: Callable[[str], None]) -> None:
        self._clean_dead_runs = clean_dead_runs
        self._note = note
        self._numbers = itertools.count(1)
        # By the name of this run's lease, and by the token of a dead run.
        self._own: dict[str, _RepeatedCheck] = {}
        self._dead_runs: dict[str, _RepeatedCheck] = {}
        # As in `Update`.
        self.cleaned: set[str] = set()
        self.unanswered: set[str] = set()

    def withhold(self, name: str, orphans: Sequence[Orphan]) -> str:
        """Watch a job's orphans. Returns a new name for its lease, as a retry needs the old one."""
        new_name = f"lost container {next(self._numbers)} of {name}"
        self._own[new_name] = _RepeatedCheck(partial(_all_gone, orphans))
        self._note(
            f"warning: the container of {name} could not be removed; "
            "what it leased is withheld until it is known to be gone"
        )
        return new_name

    def advance(self, dead_runs: Collection[str]) -> list[str]:
        """Keep the checks going. Returns the names of this run's leases that may now end."""
        # A container that is paused, or whose engine is down, outlives a killed run's grace.
        for token in dead_runs:
            if token not in self._dead_runs:
                self._dead_runs[token] = _RepeatedCheck(self._try_cleaning)
            if self._dead_runs[token].has_passed():
                self.cleaned.add(token)
            elif self._dead_runs[token].has_failed:
                self.unanswered.add(token)
        ended = [name for name, check in self._own.items() if check.has_passed()]
        for name in ended:
            del self._own[name]
        return ended

    def _try_cleaning(self) -> bool:
        try:
            with file_errors():
                self._clean_dead_runs()
        except MatrixkitError as error:
            self._note(f"warning: could not remove the containers of a dead run: {error.problem}")
            return False
        return True


def _all_gone(orphans: Sequence[Orphan]) -> bool:
    return all(is_gone() for is_gone in orphans)

"""Watching for GPUs that something outside matrixkit is using."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future

from matrixkit.model.errors import MachineError
from matrixkit.run.workers import in_thread

_PROBE_EVERY = 1.0
# An older look, such as one from before a long set-up, is not trusted.
_TRUSTED_FOR = 5.0
# nvidia-smi can fail once while a driver is busy, which must not end every waiting cell.
_TRIES = 3


class Strangers:
    def __init__(self, probe: Callable[[], dict[str, str]]) -> None:
        self._probe = probe
        self._probing: Future[dict[str, str]] | None = None
        self._leased: set[str] = set()
        self._failures = 0
        self._probed_at = -_TRUSTED_FOR
        self._watched_at = -_TRUSTED_FOR
        self._found: dict[str, str] | MachineError | None = None

    def look(self, leased: Collection[str]) -> dict[str, str] | None:
        """Who uses which GPU; None until that is known. Call it each tick while cells wait."""
        now = time.monotonic()
        if now - self._watched_at >= _TRUSTED_FOR:
            self._found = self._probing = None
        self._watched_at = now
        # A GPU that was leased at any time during a probe may have shown its holder's own work.
        self._leased.update(leased)
        if self._probing and self._probing.done():
            try:
                in_use = self._probing.result()
                self._found = {gpu: who for gpu, who in in_use.items() if gpu not in self._leased}
                self._failures = 0
            except MachineError as error:
                self._failures += 1
                self._found = error if self._failures >= _TRIES else None
            self._probing, self._probed_at = None, now
        if self._probing is None and now - self._probed_at >= _PROBE_EVERY:
            self._leased = set(leased)
            self._probing = in_thread(self._probe)
        if isinstance(self._found, MachineError):
            raise self._found
        return self._found

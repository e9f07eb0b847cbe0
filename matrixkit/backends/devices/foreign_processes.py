"""Watching for GPUs that something outside matrixkit is using."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future

from matrixkit.agent.threads import in_thread
from matrixkit.backends.resources import Fault, Resources, faulty_hardware
from matrixkit.model.errors import MachineError

_PROBE_EVERY = 1.0
# An older probe, such as one from before a long set-up, is not trusted.
_TRUSTED_FOR = 5.0
# nvidia-smi can fail once while a driver is busy, which must not end every waiting cell.
_TRIES = 3


def describe_blockers(resources: Resources, busy: dict[str, str]) -> str:
    """Name the processes on a job's GPUs. Raises MachineError if too few of those work."""
    faults = {gpu: why for gpu, why in busy.items() if isinstance(why, Fault)}
    if resources.request("", None, faults) is None:
        raise faulty_hardware("; ".join(faults[gpu.resource] for gpu in resources.among(faults)))
    taken = resources.among(busy.keys() - faults.keys())[:3]
    return "; ".join(f"GPU {gpu.id} is used by {busy[gpu.resource]}" for gpu in taken)


class ForeignProcesses:
    """A probe says nothing of a GPU that was leased meanwhile: it may show its holder's work."""

    def __init__(self, probe: Callable[[], dict[str, str]]) -> None:
        self._probe = probe
        self._probing: Future[dict[str, str]] | None = None
        self._leased: Collection[str] = ()
        self._leased_during_probe: set[str] = set()
        # Not seen unleased since their last holder, who may have left them to a foreign process.
        self.unchecked: set[str] = set()
        self._failures = 0
        self._probed_at = -_TRUSTED_FOR
        self._watched_at = -_TRUSTED_FOR
        self._found: dict[str, str] | MachineError | None = None

    def note_leased(self, leased: Collection[str]) -> None:
        """Take note of every leased resource, after each exchange with the ledger."""
        self._leased = leased
        self._leased_during_probe.update(leased)
        self.unchecked.update(leased)

    def busy_gpus(self, gpus: Collection[str]) -> dict[str, str] | None:
        """Say who uses which GPU; None until that is known. Call it each tick while cells wait."""
        if not gpus:
            return {}
        now = time.monotonic()
        if now - self._watched_at >= _TRUSTED_FOR:
            self._found = self._probing = None
        self._watched_at = now
        if self._probing and self._probing.done():
            self._read_probe(self._probing)
            self._probing, self._probed_at = None, now
        freed = any(gpu in self.unchecked and gpu not in self._leased for gpu in gpus)
        due = now - self._probed_at >= _PROBE_EVERY or (freed and not self._failures)
        if due and self._probing is None:
            self._leased_during_probe = set(self._leased)
            self._probing = in_thread(self._probe)
        if isinstance(self._found, MachineError):
            raise self._found
        return self._found

    def _read_probe(self, probe: Future[dict[str, str]]) -> None:
        try:
            in_use = probe.result()
        except MachineError as error:
            self._failures += 1
            self._found = error if self._failures >= _TRIES else None
            return
        self._failures = 0
        self.unchecked = set(self._leased_during_probe)
        self._found = {gpu: who for gpu, who in in_use.items() if gpu not in self.unchecked}

"""One run's jobs in the controller's queue. They share a name, so one call covers them all."""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.identity import is_provably_dead, own_identity
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.client import Status
from matrixkit.backends.slurm.file_transport import HEARTBEAT_SECONDS, SILENT_SECONDS
from matrixkit.executors.host import trees
from matrixkit.model.errors import MachineError

FORGOTTEN = Status("FORGOTTEN")
_LEAST_PAUSE = 2.0
_USUAL_PAUSE = 10.0
_MOST_PAUSE = 30.0


class Queue:
    def __init__(self, runs: Path, run_id: str) -> None:
        self.name = f"matrixkit-{run_id}-{secrets.token_hex(3)}"
        self.folder = runs / self.name
        runs.mkdir(parents=True, exist_ok=True)
        # Touched while the run lives: not every shared file system's locks reach across machines.
        self._alive = runs / f"{self.name}.alive"
        self._alive.write_text(own_identity())
        self.folder.mkdir(mode=0o700)
        self._watchdog = Watchdog(
            ["scancel", "--quiet", *client.own_jobs(self.name)],
            env=client.environment(),
            retry_pauses=(1, 5, 30, 120),
            remove_before=[self.folder],
            remove_after=[self._alive],
        )
        self._jobs: set[str] = set()
        # Of the jobs that had been submitted when the last listing was asked for.
        self._latest: dict[str, Status] = {}
        self.listed_at = time.monotonic()
        self._may_have_orphans = False
        self._submitting = threading.Lock()
        self._closed = threading.Event()
        self._pause = _LEAST_PAUSE
        threading.Thread(target=self._poll, daemon=True).start()

    def submit(self, options: Sequence[str], script: str, cancel: threading.Event) -> str | None:
        """Submit a job, one at a time. Returns its id, or None if cancelled first."""
        with self._submitting:
            if cancel.is_set() or self._closed.is_set():
                return None
            earlier = self._may_have_orphans
            self._may_have_orphans = True
            # sbatch holds the pipe, so that the watchdog waits for a submission that is under way.
            job = client.submit([*options, f"--job-name={self.name}"], script, self._watchdog.pipe)
            self._pause = min(self._pause, _USUAL_PAUSE if self._jobs else _LEAST_PAUSE)
            self._jobs.add(job)
            self._may_have_orphans = earlier
        return job

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def status(self, job: str) -> Status | None:
        return self._latest.get(job)

    def poll_soon(self) -> None:
        self._pause = _LEAST_PAUSE

    def forget(self, job: str, *, has_ended: bool) -> None:
        if not has_ended:
            try:
                client.cancel(job)
            except MachineError:
                self._may_have_orphans = True
        self._jobs.discard(job)

    def close(self) -> None:
        self._closed.set()
        with self._submitting:
            if not self._jobs and not self._may_have_orphans:
                self._watchdog.dismiss()
            self._watchdog.close(wait=5)

    def _poll(self) -> None:
        """Keep the heartbeat, and list the jobs for the live status and to find lost ones."""
        asked_at = touched_at = time.monotonic()
        while not self._closed.wait(0.25):
            if time.monotonic() - touched_at > HEARTBEAT_SECONDS:
                touched_at = time.monotonic()
                with suppress(OSError):
                    os.utime(self._alive)
            jobs = list(self._jobs)
            if not jobs:
                asked_at = time.monotonic()
            elif time.monotonic() - asked_at >= self._pause:
                self._pause = min(_MOST_PAUSE, self._pause * 1.5)
                # A controller that does not answer is no reason to give up on jobs that run.
                with suppress(MachineError):
                    listed = client.statuses(self.name)
                    self.listed_at = time.monotonic()
                    self._latest = {job: listed.get(job, FORGOTTEN) for job in jobs}
                asked_at = time.monotonic()


def clean_dead_runs(runs: Path, *, dry_run: bool) -> Iterator[str]:
    """Clear up after runs whose watchdog died with them, as when the login node restarts."""
    for mark in sorted(runs.glob("*.alive")):
        # Tidying up never decides a verdict; the next run tries again.
        with suppress(OSError, MachineError):
            is_silent = time.time() - mark.stat().st_mtime > SILENT_SECONDS
            if is_silent or is_provably_dead(mark.read_text()):
                if not dry_run:
                    client.cancel(*client.own_jobs(mark.stem))
                    trees.remove(mark.with_suffix(""))
                    mark.unlink()
                yield f"Slurm jobs and files of {mark.stem}"

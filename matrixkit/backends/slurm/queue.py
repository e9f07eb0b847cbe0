"""One run's jobs in the controller's queue. They share a name, so one call covers them all."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.identity import is_provably_dead, own_identity
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.slurm import client
from matrixkit.backends.slurm.client import Status
from matrixkit.backends.slurm.file_transport import HEARTBEAT_SECONDS, SILENT_SECONDS
from matrixkit.executors.host import trees
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError

_log = logging.getLogger(__name__)

FORGOTTEN = Status("FORGOTTEN")
_LEAST_PAUSE = 2.0
_USUAL_PAUSE = 10.0
_MOST_PAUSE = 30.0
_CLOSE_SECONDS = 5.0


class Queue:
    def __init__(self, runs: Path, run_id: str, note: Callable[[str], None]) -> None:
        self.note = note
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
            self._watchdog.close(wait=_CLOSE_SECONDS)
        # The watchdog removes the mark last.
        if self._alive.exists():
            command = " ".join(["scancel", *client.own_jobs(self.name)])
            self.note(f"warning: this run's Slurm jobs may be left; cancel them with '{command}'")
        if self.folder.exists():
            self.note(f"warning: this run's files are left in {self.folder}")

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
                    latest = {job: listed.get(job, FORGOTTEN) for job in jobs}
                    for job, status in latest.items():
                        if status != self._latest.get(job):
                            _log.debug("Slurm job %s is %s (%s)", job, status.state, status.reason)
                    self._latest = latest
                asked_at = time.monotonic()


def clean_dead_runs(runs: Path, note: Callable[[str], None], *, dry_run: bool) -> Iterator[str]:
    """Clean up after runs whose watchdog died with them, as when the login node restarts."""
    for mark in sorted(runs.glob("*.alive")):
        try:
            is_silent = time.time() - mark.stat().st_mtime > SILENT_SECONDS
            is_dead = is_silent or is_provably_dead(mark.read_text())
        except OSError:
            # Its run has just ended, or is another user's.
            continue
        if not is_dead:
            continue
        what = f"Slurm jobs and files of {mark.stem}"
        try:
            if not dry_run:
                with file_errors():
                    client.cancel(*client.own_jobs(mark.stem))
                    trees.remove(mark.with_suffix(""))
                    mark.unlink(missing_ok=True)
        except MachineError as error:
            note(f"warning: the {what} are left: {error.problem}")
        else:
            yield what

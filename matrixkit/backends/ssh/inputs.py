"""Sending an SSH host the outputs that a cell needs."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrixkit.agent.rpc import ChannelClosedError, Client
from matrixkit.executors.outputs import pack, until_cancelled
from matrixkit.executors.protocol import Job, StartTask, Task

_PROGRESS_BYTES = 10_000_000


@dataclass
class InputSender:
    rpc: Client
    host: str
    cancel: threading.Event
    # By our folder.
    _locks: dict[Path, threading.Lock] = field(default_factory=dict)
    _copies: dict[Path, Path] = field(default_factory=dict)

    def for_job(self, job: Job) -> Job:
        """Return the job with the path that its inputs have there."""
        if job.needed_outputs is None:
            return job
        return replace(job, needed_outputs=self.send(job.needed_outputs))

    def send(self, folder: Path, start: StartTask | None = None) -> Path:
        """Send the folder once, and return its path there. With `start`, that is shown."""
        with self._locks.setdefault(folder, threading.Lock()):
            if folder in self._copies:
                return self._copies[folder]
            if start:
                with start(f"copy inputs to {self.host}") as task:
                    self._copies[folder] = self._transfer(folder, task)
            else:
                self._copies[folder] = self._transfer(folder, None)
            return self._copies[folder]

    def _transfer(self, folder: Path, task: Task | None) -> Path:
        sent = shown = 0
        with self.rpc.stream("inputs.receive") as channel:
            # If the SSH host stops listening, as when its disk is full, its answer says why.
            with suppress(ChannelClosedError):
                for chunk in until_cancelled(pack(folder, "inputs"), self.cancel):
                    channel.send(chunk)
                    sent += len(chunk)
                    if task and sent - shown > _PROGRESS_BYTES:
                        shown = sent
                        task.progress(f"{sent / 1e6:.0f} MB")
                channel.send(b"")
            there: Path = channel.receive()
        if task:
            task.log.note(f"sent {sent} bytes")
        return there

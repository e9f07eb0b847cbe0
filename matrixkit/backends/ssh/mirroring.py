"""Sending the SSH host those of our files that it does not have yet."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress

from matrixkit.agent.rpc import Channel, ChannelClosedError, Client
from matrixkit.executors.protocol import StartTask, Task
from matrixkit.model.errors import StoppedError
from matrixkit.model.text import counted
from matrixkit.source.frozen import File, Files


class Mirroring:
    """Fills one of an agent's mirrors."""

    def __init__(self, rpc: Client, mirror: str, host: str) -> None:
        self._rpc = rpc
        self._mirror = mirror
        self._host = host
        # By the digest of each set of files.
        self._locks: dict[str, threading.Lock] = {}
        self._sent: set[str] = set()

    def send(self, files: Files, start: StartTask | None = None) -> str:
        """Send the files once, and return their key there. With `start`, a transfer is shown."""
        with self._locks.setdefault(files.digest, threading.Lock()):
            if files.digest not in self._sent:
                self._transfer(files, start)
                self._sent.add(files.digest)
        return files.digest

    def _transfer(self, files: Files, start: StartTask | None) -> None:
        with ExitStack() as stack:
            listed = (files.digest, files.files, files.empty_folders)
            channel = stack.enter_context(self._rpc.stream(f"{self._mirror}.receive", *listed))
            by_digest = {file.digest: file for file in files.files}
            missing = [by_digest[each] for each in channel.receive()]
            task = None
            if missing and start:
                task = stack.enter_context(start(f"copy the source to {self._host}"))
            # If the SSH host stops listening, as when its disk is full, its answer says why.
            with suppress(ChannelClosedError):
                _send_contents(channel, files, missing, task)
            channel.receive()


def _send_contents(channel: Channel, files: Files, missing: list[File], task: Task | None) -> None:
    total = sum(file.size for file in missing)
    done = shown = 0
    for file in missing:
        for chunk in files.content(file):
            channel.send(chunk)
            done += len(chunk)
            if task and task.cancel.is_set():
                raise StoppedError
            if task and done - shown >= 1e6:
                shown = done
                task.progress(f"{done / 1e6:.0f} of {total / 1e6:.0f} MB")
        channel.send(b"")
    if task:
        task.log.note(f"sent {len(missing)} of {counted(len(files.files), 'file')}, {total} bytes")

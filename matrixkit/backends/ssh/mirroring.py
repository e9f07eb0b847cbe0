"""Sending the SSH host those of our files that it does not have yet."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from matrixkit.agent.rpc import Channel, ChannelClosedError
from matrixkit.backends.ssh.session import Session
from matrixkit.executors.protocol import StartTask, Task
from matrixkit.model.errors import StoppedError
from matrixkit.model.text import counted
from matrixkit.source.frozen import File, Files, freeze
from matrixkit.source.listing import Listing


class Mirroring:
    def __init__(self, mirror: str) -> None:
        self._mirror = mirror
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self._sent: set[tuple[int, str]] = set()

    def send(self, session: Session, files: Files, start: StartTask | None = None) -> str:
        """Returns the name by which the SSH host knows them. With `start`, a transfer is shown."""
        sending = (session.number, files.digest)
        with self._locks.setdefault(sending, threading.Lock()):
            if sending not in self._sent:
                self._transfer(session, files, start)
                self._sent.add(sending)
        return files.digest

    def _transfer(self, session: Session, files: Files, start: StartTask | None) -> None:
        with ExitStack() as stack:
            listed = (files.digest, files.files, files.empty_folders)
            channel = stack.enter_context(session.rpc.stream(f"{self._mirror}.receive", *listed))
            by_digest = {file.digest: file for file in files.files}
            missing = [by_digest[each] for each in channel.receive()]
            task = None
            if missing and start:
                task = stack.enter_context(start(f"copy the source to {session.target.host}"))
            # If the SSH host stops listening, as when its disk is full, its answer says why.
            with suppress(ChannelClosedError):
                _send_contents(channel, files, missing, task)
            channel.receive()


def _send_contents(channel: Channel, files: Files, missing: list[File], task: Task | None) -> None:
    total, done, shown = sum(file.size for file in missing), 0, 0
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


def local_files(paths: Iterable[Path]) -> Files:
    """Files from anywhere on this machine, in the order given."""
    return freeze(Listing(Path("/"), tuple(str(path.resolve())[1:] for path in paths)))

"""A sandbox on an SSH host or a Slurm node, as seen from here."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import msgspec

import matrixkit.backends.remote.wire  # noqa: F401
from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.rpc import Channel, ChannelClosedError, Client
from matrixkit.backends.remote.shell import remote_shell
from matrixkit.executors.artifacts import ArtifactWriter, ChunkReader
from matrixkit.executors.protocol import (
    Exit,
    Folder,
    HostInputs,
    Job,
    Process,
    Sandbox,
    Shell,
    ShellRequest,
    Snapshot,
)
from matrixkit.model.errors import MachineError, StoppedError


def portable_job(job: Job, host_inputs: HostInputs) -> Job:
    """Make a job that can be sent. Its files must get to the other machine in some other way."""
    return replace(job, settings=_plain(job.settings), files=None, host_inputs=host_inputs)


def _plain(value: Any) -> Any:
    """Turn settings into values that a bare Python has. Their fields stay, and their methods go."""
    if isinstance(value, msgspec.Struct):
        return SimpleNamespace(**_plain(msgspec.structs.asdict(value)))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return msgspec.to_builtins(value)


class RemoteSandbox(Sandbox):
    def __init__(self, rpc: Client) -> None:
        self._rpc = rpc
        self._number: int | None = None
        self._output: Channel | None = None
        # How the job ended, or what was raised in place of that.
        self._end: Exit | Exception | None = None

    @contextmanager
    def open(self, request: Any, cancel: threading.Event) -> Iterator[Sandbox]:
        """Start the request's `job`. When the block ends, so have all of the job's processes."""
        with self._rpc.stream("sandbox.hold", request) as channel:
            while not channel.readable_within(0.05):
                if cancel.is_set():
                    # The job may be starting just now, and its lease must last until it has ended.
                    with suppress(MachineError, OSError):
                        _release(channel)
                    raise StoppedError
            self._number = channel.receive()
            try:
                if request.job.script is None:
                    yield self
                    return
                self._output = self._rpc.open("sandbox.follow", self._number)
                with closing(self._output):
                    yield self
            finally:
                try:
                    _release(channel)
                except (MachineError, OSError) as error:
                    self._rpc.note(f"warning: a job's files may be left: {error}")

    @property
    def process(self) -> Process:
        return self

    def read(self) -> bytes:
        assert self._output
        if self._end is not None:
            return b""
        try:
            message = self._output.receive()
        except Exception as error:
            message = error
        if isinstance(message, bytes):
            return message
        self._end = message
        return b""

    def wait(self) -> Exit:
        """Return the supervisor's own word. No broken link or state of Slurm's can pass for it."""
        if isinstance(self._end, Exit):
            return self._end
        if self._end is None or isinstance(self._end, ChannelClosedError):
            raise self._rpc.lost()
        raise self._end

    def stop(self) -> None:
        self._rpc.notify("sandbox.stop", self._number)

    def kill(self) -> None:
        self._rpc.notify("sandbox.kill", self._number)

    def processes(self) -> list[ProcessInfo]:
        return self._rpc.try_call("sandbox.processes", self._number) or []

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        self._rpc.try_call("sandbox.send_signal", self._number, list(pids), names)

    def report(self) -> list[str]:
        # Like artifacts, it must not hide why a cell failed.
        return self._rpc.try_call("sandbox.report", self._number) or []

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        with self._rpc.stream("sandbox.collect", self._number, folder) as channel:
            for kind, name, *reason in iter(channel.receive, None):
                if kind != "add":
                    writer.leave_out(name, *reason)
                    continue
                chunks = channel.chunks()
                writer.add(name, io.BufferedReader(ChunkReader(chunks)))
                # What is left of a file that was refused.
                for _ in chunks:
                    pass

    def output(self) -> Iterator[bytes]:
        with self._rpc.stream("sandbox.output", self._number) as channel:
            yield from iter(channel.receive, None)

    def commit(self, key: str, seconds: float) -> Snapshot:
        snapshot: Snapshot = self._rpc.call("sandbox.commit", self._number, key, seconds)
        return snapshot

    def shell(self, request: ShellRequest) -> AbstractContextManager[Shell]:
        assert self._number is not None
        return remote_shell(self._rpc, self._number, request)


def _release(channel: Channel) -> None:
    """End the sandbox that the channel holds, and wait for that. A lost one ends by itself."""
    with suppress(ChannelClosedError):
        channel.send(None)
        # The sandbox's number may still be on its way.
        while channel.receive() is not None:
            pass

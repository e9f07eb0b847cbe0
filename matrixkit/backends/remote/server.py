"""Serving sandboxes to the orchestrator. This runs on the SSH host or the Slurm node."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, cast

import matrixkit.backends.remote.wire  # noqa: F401
from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.rpc import Channel, ChannelClosedError, Server
from matrixkit.backends.remote.shell import ShellServer
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.protocol import Exit, Folder, Sandbox, Shell, ShellRequest, Snapshot

# Opens a sandbox for a back end's own request, which has a `job`. The channel becomes readable
# if the orchestrator gives up meanwhile.
OpenSandbox = Callable[[Channel, Any], AbstractContextManager[Sandbox]]


@dataclass
class _Held:
    sandbox: Sandbox
    # Held while its output is read, and while its files are. The sandbox stays open until then.
    output_lock: threading.Lock = field(default_factory=threading.Lock)
    files_lock: threading.Lock = field(default_factory=threading.Lock)


class SandboxServer:
    def __init__(self, server: Server, open_sandbox: OpenSandbox) -> None:
        self._open_sandbox = open_sandbox
        self._held: dict[int, _Held] = {}
        self._numbers = itertools.count()
        calls = ("stop", "kill", "processes", "send_signal", "report", "commit")
        server.expose("sandbox", self, calls, streams=("hold", "follow", "collect", "output"))
        ShellServer(server, self._open_shell)

    def hold(self, channel: Channel, request: Any) -> None:
        """Open a sandbox and send its number. It ends at the next message, or with the channel."""
        number = next(self._numbers)
        with self._open_sandbox(channel, request) as sandbox:
            held = self._held[number] = _Held(sandbox)
            with suppress(ChannelClosedError):
                channel.send(number)
                channel.receive()
            del self._held[number]
            if request.job.script is not None:
                sandbox.process.stop()
                with held.output_lock:
                    # A job that is ending could block on output that nobody reads.
                    while sandbox.process.read():
                        pass
            # Let a commit, copy or shell finish. No later one finds the sandbox.
            with held.files_lock:
                pass

    def follow(self, channel: Channel, number: int) -> Exit:
        """Send all of the job's output, and only then say how it ended."""
        with self._find(number).output_lock:
            sandbox = self._find(number).sandbox
            while data := sandbox.process.read():
                channel.send(data)
            return sandbox.process.wait()

    def stop(self, number: int) -> None:
        self._find(number).sandbox.process.stop()

    def kill(self, number: int) -> None:
        self._find(number).sandbox.process.kill()

    def processes(self, number: int) -> list[ProcessInfo]:
        return self._find(number).sandbox.process.processes()

    def send_signal(self, number: int, pids: Sequence[int], names: Sequence[str]) -> None:
        self._find(number).sandbox.process.send_signal(pids, *names)

    def report(self, number: int) -> list[str]:
        return self._find(number).sandbox.report()

    def collect(self, channel: Channel, number: int, folder: Folder) -> None:
        with self._find(number).files_lock:
            sandbox = self._find(number).sandbox
            sandbox.collect(cast(ArtifactWriter, _ArtifactSender(channel)), folder)

    def output(self, channel: Channel, number: int) -> None:
        with self._find(number).files_lock:
            for chunk in self._find(number).sandbox.output():
                channel.send(chunk)

    def commit(self, number: int, key: str, seconds: float) -> Snapshot:
        with self._find(number).files_lock:
            sandbox = self._find(number).sandbox
            return sandbox.commit(key, seconds)

    @contextmanager
    def _open_shell(self, number: int, request: ShellRequest) -> Iterator[Shell]:
        with self._find(number).files_lock, self._find(number).sandbox.shell(request) as shell:
            yield shell

    def _find(self, number: int) -> _Held:
        """Find a sandbox, also after waiting for its lock. If it has ended, do not respond."""
        held = self._held.get(number)
        if held is None:
            raise ChannelClosedError
        return held


class _ArtifactSender:
    """Stands in for an ArtifactWriter. The real one, with the secrets, is at the other end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def add(self, name: str, content: IO[bytes]) -> None:
        self._channel.send(("add", name))
        for chunk in iter(partial(content.read, 1 << 20), b""):
            self._channel.send(chunk)
        self._channel.send(b"")

    def leave_out(self, *name_and_reason: str) -> None:
        self._channel.send(("leave out", *name_and_reason))

"""A shell in a sandbox on another machine. Both ends are here.

It takes three channels, so that none can hold up another: a shell that reads no input must still
be resized and closed. One holds the shell open, one brings its input, and one takes its output.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from matrixkit.agent.rpc import Channel, ChannelClosedError, Client, Server
from matrixkit.executors.protocol import Exit, Shell, ShellRequest

# Opens a shell in the sandbox of that number.
OpenShell = Callable[[int, ShellRequest], AbstractContextManager[Shell]]


class ShellServer:
    def __init__(self, server: Server, open_shell: OpenShell) -> None:
        self._open_shell = open_shell
        self._shells: dict[int, Shell] = {}
        self._numbers = itertools.count()
        server.expose("shell", self, calls=["end"], streams=("hold", "feed", "follow"))

    def hold(self, channel: Channel, sandbox: int, request: ShellRequest) -> None:
        """Open a shell, and apply each size that comes. It ends at None, or with the channel."""
        number = next(self._numbers)
        with self._open_shell(sandbox, request) as shell:
            self._shells[number] = shell
            try:
                channel.send((number, list(shell.script_command)))
                for size in iter(channel.receive, None):
                    shell.resize(size)
            finally:
                del self._shells[number]

    def feed(self, channel: Channel, number: int) -> None:
        shell = self._find(number)
        for data in channel.chunks():
            shell.write(data)
        shell.end_input()

    def follow(self, channel: Channel, number: int) -> None:
        shell = self._find(number)
        while data := shell.read():
            channel.send(data)

    def end(self, number: int) -> Exit:
        return Exit(self._find(number).status())

    def _find(self, number: int) -> Shell:
        shell = self._shells.get(number)
        if shell is None:
            raise ChannelClosedError
        return shell


class _RemoteShell:
    def __init__(self, rpc: Client, holder: Channel, stack: ExitStack) -> None:
        self._rpc = rpc
        self._holder = holder
        self._number, command = holder.receive()
        self.script_command: Sequence[str] = command
        self._input = stack.enter_context(closing(rpc.open("shell.feed", self._number)))
        self._output = stack.enter_context(closing(rpc.open("shell.follow", self._number)))
        # What cut the output short.
        self._error: Exception | None = None

    def read(self) -> bytes:
        try:
            return self._output.receive() or b""
        except Exception as error:
            self._error = error
            return b""

    def write(self, data: bytes) -> None:
        if data:
            _send(self._input, data)

    def end_input(self) -> None:
        _send(self._input, b"")

    def resize(self, size: os.terminal_size) -> None:
        _send(self._holder, size)

    def status(self) -> int:
        if self._error:
            raise self._error
        end: Exit = self._rpc.call("shell.end", self._number)
        assert end.code is not None
        return end.code


@contextmanager
def remote_shell(rpc: Client, sandbox: int, request: ShellRequest) -> Iterator[Shell]:
    """Open a shell. When the block ends, so have its processes, unless the machine is lost."""
    with rpc.stream("shell.hold", sandbox, request) as holder:
        with ExitStack() as stack:
            yield _RemoteShell(rpc, holder, stack)
        with suppress(ChannelClosedError):
            holder.send(None)
            holder.receive()


def _send(channel: Channel, message: object) -> None:
    # Whoever reads the output finds out that the other end is gone.
    with suppress(ChannelClosedError):
        channel.send(message)

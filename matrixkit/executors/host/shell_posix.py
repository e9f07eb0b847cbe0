"""A shell on the host, under the same guardian as a job."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import fcntl
import os
import struct
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO

from matrixkit.executors.host.process_posix import HostProcess
from matrixkit.executors.protocol import Shell
from matrixkit.model.errors import MachineError


class _HostShell:
    def __init__(
        self, process: HostProcess, keys: FileIO, screen: FileIO, script_command: Sequence[str]
    ) -> None:
        self._process, self._keys, self._screen = process, keys, screen
        self.script_command = script_command

    def read(self) -> bytes:
        try:
            return self._screen.read(1 << 16)
        except (OSError, ValueError):
            # A terminal ends with an error.
            return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError, ValueError):
            while data:
                data = data[self._keys.write(data) :]

    def end_input(self) -> None:
        self._keys.close()

    def resize(self, size: os.terminal_size) -> None:
        _resize(self._screen.fileno(), size)

    def status(self) -> int:
        self._process.read()
        end = self._process.wait()
        if end.code is None:
            raise MachineError(f"cannot open a shell: {end.problem}", cause="script")
        return end.code


@contextmanager
def open_shell(
    start: Callable[[Sequence[int]], HostProcess],
    terminal: os.terminal_size | None,
    script_command: Sequence[str],
) -> Iterator[Shell]:
    if terminal:
        screen, device = os.openpty()
        _resize(screen, terminal)
        keys, theirs = os.dup(screen), [device]
    else:
        (their_input, keys), (screen, their_output) = os.pipe(), os.pipe()
        theirs = [their_input, their_output]
    with ExitStack() as stack:
        ours = (stack.enter_context(FileIO(keys, "w")), stack.enter_context(FileIO(screen)))
        try:
            process = start(theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        stack.callback(process.close)
        yield _HostShell(process, *ours, script_command)


def _resize(terminal: int, size: os.terminal_size) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.lines, size.columns, 0, 0))

"""A shell in a container whose supervisor keeps it running, and ends it as it would a job."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial

from matrixkit.executors.docker import payload
from matrixkit.executors.docker.container import Container, take_frames
from matrixkit.executors.docker.engine import ENGINE_ERRORS, Engine
from matrixkit.executors.docker.inside import await_shell
from matrixkit.executors.protocol import Shell, ShellRequest
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError

# The engine always watches for some sequence, and by default would hold back Ctrl-P.
_DETACH_KEYS = "ctrl-^,ctrl-],ctrl-_,ctrl-^,ctrl-]"


class _ContainerShell:
    def __init__(self, engine: Engine, container: str, request: ShellRequest) -> None:
        self.script_command: Sequence[str] = payload.script_command(request.script)
        self._engine = engine
        self._is_terminal = tty = request.terminal is not None
        self._received = bytearray()
        with engine.doing("open a shell"):
            command = payload.shell_command(request.script)
            self._id = engine.api.exec_create(
                container, command, stdin=True, tty=tty, detach_keys=_DETACH_KEYS
            )["Id"]
            start = partial(engine.api.exec_start, self._id, tty=tty, socket=True)
            self._stream = engine.open_stream(start)
            self._socket = self._stream.socket
        if request.terminal:
            self.resize(request.terminal)
        # Output that came with the engine's answer would have been lost, so it waits for this.
        self.write(b"\n")

    def read(self) -> bytes:
        with suppress(OSError, ValueError):
            while data := self._socket.recv(1 << 16):
                if self._is_terminal:
                    return bytes(data)
                self._received += data
                if output := take_frames(self._received, Reports()):
                    return output
        return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(data)

    def end_input(self) -> None:
        if type(self._socket) is socket.socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        else:
            # TLS and SSH connections cannot be half closed.
            self.write(b"\nexit\n")

    def resize(self, size: os.terminal_size) -> None:
        with suppress(*ENGINE_ERRORS):
            self._engine.api.exec_resize(self._id, height=size.lines, width=size.columns)

    def status(self) -> int:
        for _ in range(100):
            with self._engine.doing("wait for the shell"):
                state = self._engine.api.exec_inspect(self._id)
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            time.sleep(0.05)
        raise MachineError("the connection to the shell broke", cause="daemon")

    def close(self) -> None:
        self._stream.close()


@contextmanager
def shell_in(
    engine: Engine, container: Container, program: bytes, request: ShellRequest
) -> Iterator[Shell]:
    container.restart(program)
    await_shell(container)
    try:
        with closing(_ContainerShell(engine, container.id, request)) as shell:
            yield shell
    finally:
        container.stop()
        while container.read():
            pass

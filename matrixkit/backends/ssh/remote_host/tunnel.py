"""One connection of the orchestrator's to the SSH host's Docker engine."""

from __future__ import annotations

import os
import re
import socket
import tempfile
import threading
from contextlib import suppress

_ATTACH = re.compile(rb"POST \S*/containers/\w+/attach[? ]")
_CHUNK = 1 << 18


class Tunnel:
    """Takes a container's output as fast as it comes, however slow or broken the link is.

    Two seconds after a container has ended, the engine drops what its client has not read.
    """

    def __init__(self, engine: socket.socket, link: socket.socket, folder: str) -> None:
        self._engine, self._link, self._folder = engine, link, folder
        self._attached = False
        # Of the backlog: how much is in it, how much has been sent, and whether that is all.
        self._written = self._sent = 0
        self._ended = False
        self._change = threading.Condition()

    def run(self) -> None:
        with self._engine, self._link:
            requests = threading.Thread(target=self._carry_requests, daemon=True)
            requests.start()
            with suppress(OSError):
                while data := self._engine.recv(_CHUNK):
                    self._link.sendall(data)
                    if self._attached:
                        self._carry_output()
                        break
            _shutdown(self._link, socket.SHUT_RDWR)
            _shutdown(self._engine, socket.SHUT_RDWR)
            requests.join()

    def _carry_requests(self) -> None:
        with suppress(OSError):
            while data := self._link.recv(_CHUNK):
                self._attached = self._attached or bool(_ATTACH.match(data))
                self._engine.sendall(data)
        _shutdown(self._engine, socket.SHUT_WR)

    def _carry_output(self) -> None:
        # It has no name, so that no one finds the output, with its secrets, unmasked.
        with tempfile.TemporaryFile(buffering=0, dir=self._folder) as file:
            backlog = file.fileno()
            filler = threading.Thread(target=self._fill, args=(backlog,), daemon=True)
            filler.start()
            try:
                while data := self._next(backlog):
                    self._link.sendall(data)
            finally:
                _shutdown(self._engine, socket.SHUT_RDWR)
                filler.join()

    def _fill(self, backlog: int) -> None:
        try:
            while data := self._engine.recv(_CHUNK):
                with self._change:
                    if self._sent == self._written:
                        self._sent = self._written = 0
                    while data:
                        size = os.pwrite(backlog, data, self._written)
                        self._written, data = self._written + size, data[size:]
                    self._change.notify()
        # With a full disk the exit status is cut off too, so the attempt is an error.
        except OSError:
            pass
        with self._change:
            self._ended = True
            self._change.notify()

    def _next(self, backlog: int) -> bytes:
        with self._change:
            self._change.wait_for(lambda: self._sent < self._written or self._ended)
            data = os.pread(backlog, min(_CHUNK, self._written - self._sent), self._sent)
            self._sent += len(data)
            return data


def _shutdown(end: socket.socket, how: int) -> None:
    with suppress(OSError):
        end.shutdown(how)

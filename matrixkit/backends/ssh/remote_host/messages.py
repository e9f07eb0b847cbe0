"""What the two ends say to each other on a channel: bytes, plain values and errors.

Not pickle, which would let any cell on the SSH host run code on the orchestrator.
"""

from __future__ import annotations

import dataclasses
import json
import select
import socket
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from matrixkit.agent.granting import Lease, Request
from matrixkit.agent.ledger import Update, View
from matrixkit.agent.processes import ProcessInfo
from matrixkit.executors.file_times import Inputs
from matrixkit.executors.protocol import Attachment, Exit, HostInputs, Job, Slot, Snapshot, Stored
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.shell import Script
from matrixkit.source.frozen import File

# What a channel is for: one answer, a longer conversation, or the Docker engine's own protocol.
CALL, STREAM, ENGINE = "call", "stream", "engine"

_HEADER = struct.Struct(">cI")
_BYTES, _VALUE, _PACKED = b"b", b"v", b"z"
_WORTH_PACKING = 8192
_CONTAINERS = {each.__name__: each for each in (list, tuple, set)}
_ERRORS = {each.__name__: each for each in (MachineError, UnavailableError)}
_RECORDS: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(HostInputs, Attachment, Exit, File, Inputs, Job),
        *(Lease, Request, Script, Slot, Snapshot, Stored, Update, View),
    )
}

_OTHERS: dict[str, Any] = {"Path": Path, "OSError": OSError, "ProcessInfo": ProcessInfo}


class Channel:
    def __init__(self, end: socket.socket, broken: Callable[[], Exception] = EOFError) -> None:
        """`broken` gives the error for a channel that has ended."""
        self._socket, self._broken = end, broken
        self._stream = end.makefile("rb")

    def send(self, message: Any) -> None:
        kind, body = _BYTES, message
        if not isinstance(message, bytes):
            kind, body = _VALUE, json.dumps(_encode(message)).encode()
            if len(body) > _WORTH_PACKING:
                kind, body = _PACKED, zlib.compress(body, 1)
        try:
            self._socket.sendall(_HEADER.pack(kind, len(body)) + body)
        except OSError:
            raise self._broken() from None

    def receive(self) -> Any:
        """An error that was sent is raised."""
        kind, size = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(size)
        if kind == _BYTES:
            return body
        message = _decode(json.loads(zlib.decompress(body) if kind == _PACKED else body))
        if isinstance(message, Exception):
            raise message
        return message

    def chunks(self) -> Iterator[bytes]:
        """Bytes, up to an empty message."""
        return iter(self.receive, b"")

    def readable_within(self, seconds: float) -> bool:
        """Whether the other end speaks or hangs up. Blind to what a `receive` has read ahead."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def shutdown(self) -> None:
        """From any thread. One that is waiting for a message gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shutdown()
        self._stream.close()
        self._socket.close()

    def _read(self, size: int) -> bytes:
        with suppress(OSError, ValueError):
            if len(data := self._stream.read(size)) == size:
                return data
        raise self._broken()


def _encode(value: Any) -> Any:
    """Whatever JSON has no type for becomes a list that starts with its type's name."""
    name = type(value).__name__
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {key: _encode(each) for key, each in value.items()}
    if isinstance(value, Path):
        return ["Path", str(value)]
    if isinstance(value, MachineError):
        kind = name if name in _ERRORS else "MachineError"
        return [kind, value.problem, value.fix, value.cause, value.transient]
    if isinstance(value, OSError):
        path = None if value.filename is None else str(value.filename)
        return ["OSError", value.errno, value.strerror or str(value), path]
    if name in _RECORDS:
        return [name, *(_encode(getattr(value, each.name)) for each in dataclasses.fields(value))]
    return [name, *map(_encode, value)]


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decode(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    name, parts = value[0], [_decode(each) for each in value[1:]]
    if name in _CONTAINERS:
        return _CONTAINERS[name](parts)
    if name in _ERRORS:
        return _ERRORS[name](parts[0], parts[1], cause=parts[2], transient=parts[3])
    return (_RECORDS.get(name) or _OTHERS[name])(*parts)

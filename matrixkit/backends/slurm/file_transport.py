"""The files through which matrixkit and one job talk.

All exist before the job does, and are opened anew for each look. That is what NFS needs to show
one machine at once what another has written.
"""

from __future__ import annotations

import os
import pickle
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixkit.backends.slurm.encryption import KEY_BYTES, apply_keystream

HEARTBEAT_SECONDS = 10.0
# A job ends by itself when its run has shown no sign of life for this long.
SILENT_SECONDS = 300.0
_SIZE = struct.Struct(">I")


@dataclass(frozen=True)
class NodeInfo:
    """A job's first response."""

    node: str
    gpus: tuple[str, ...]
    port: int


class Stream:
    """A file that one side appends to and the other follows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self._partial = b""

    def write(self, data: bytes) -> None:
        with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(data)

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(1 << 20)
        self.offset += len(data)
        return data

    def send(self, *message: Any) -> None:
        body = pickle.dumps(message)
        self.write(_SIZE.pack(len(body)) + body)

    def receive(self) -> list[tuple[Any, ...]]:
        messages = []
        while data := self.read():
            self._partial += data
        while len(self._partial) >= _SIZE.size:
            end = _SIZE.size + _SIZE.unpack_from(self._partial)[0]
            if len(self._partial) < end:
                break
            messages.append(pickle.loads(self._partial[_SIZE.size : end]))
            self._partial = self._partial[end:]
        return messages


class EncryptedStream(Stream):
    """The writer advances `offset` itself. The key goes with each request, and is then erased."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.key = os.urandom(KEY_BYTES)

    def write(self, data: bytes) -> None:
        super().write(apply_keystream(self.key, self.offset, data))

    def read(self) -> bytes:
        offset = self.offset
        return apply_keystream(self.key, offset, super().read())


class FileTransport:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requests = Stream(folder / "requests")
        self.responses = Stream(folder / "responses")
        # Not masked yet, since the cell's patterns must see what it printed.
        self.output = EncryptedStream(folder / "output")
        # The only file that holds variables. It is written once the job runs, which empties it.
        self.request = folder / "request"
        self.artifacts = folder / "artifacts"
        self.slurm_log = folder / "slurm.log"

    def put_request(self, request: Any) -> None:
        self.request.write_bytes(pickle.dumps((request, self.output.key)))

    def take_request(self) -> Any:
        request, self.output.key = pickle.loads(self.request.read_bytes())
        os.truncate(self.request, 0)
        return request

    def last_heartbeat(self) -> float:
        """Only its changes mean anything: the machines' clocks may differ."""
        with open(f"{self.folder.parent}.alive") as mark:
            return os.fstat(mark.fileno()).st_mtime

    def create(self) -> None:
        # Messages are pickles, so nobody else may write here.
        self.folder.mkdir(mode=0o700)
        for path in (self.requests.path, self.responses.path, self.output.path, self.request):
            path.touch()


class PollInterval:
    """Looks often just after something has happened, and twice a second when nothing does."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def reset(self) -> None:
        self._since = time.monotonic()

    def pause(self) -> None:
        time.sleep(min(0.5, 0.01 + (time.monotonic() - self._since) / 10))

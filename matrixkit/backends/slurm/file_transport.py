"""A wire between matrixkit and one batch job, made of two files on the shared file system.

Each file carries one direction, and holds at most one batch of bytes. The writer fills it only
when it is empty, and the reader empties it as soon as it has the batch. So variables and unmasked
output are there only between one side's write and the other side's next poll.

All files exist before the job does, and are opened anew for each poll. That is what NFS needs to
show one machine at once what another has written.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import time
import zlib
from contextlib import suppress
from pathlib import Path

HEARTBEAT_SECONDS = 10.0
# A job ends by itself when its run has shown no sign of life for this long.
SILENT_SECONDS = 300.0
# For the link on this wire. It is large, since a round trip takes two polls.
WINDOW = 8 << 20
# In a job's folder: a file for each direction, and one that the job fills as it starts.
REQUESTS = "requests"
RESPONSES = "responses"
STARTED = "started"

# A batch's size, its checksum, and whether it is the last. A reader may see only part of a write,
# and NFS may show a later part first.
_HEADER = struct.Struct(">II?")
# After a batch of this size, more is probably waiting.
_BULK_BYTES = 1 << 20
# Bytes that come this soon after each other go in one batch, but no batch waits for long.
_BURST_MILLISECONDS = 2
_GATHER_SECONDS = 0.1


def create_files(folder: Path) -> None:
    folder.mkdir(mode=0o700)
    for name in (REQUESTS, RESPONSES, STARTED):
        (folder / name).touch()


def poll_interval(idle_since: float) -> float:
    """Seconds to the next poll: few just after something has happened, and half of one at most."""
    return min(0.5, 0.01 + (time.monotonic() - idle_since) / 10)


class FileTransport:
    def __init__(self, folder: Path, *, on_node: bool) -> None:
        self._on_node = on_node
        self._incoming = folder / (REQUESTS if on_node else RESPONSES)
        self._outgoing = folder / (RESPONSES if on_node else REQUESTS)
        # The first is for a link, which closes it to end the exchange.
        self.wire, self._socket = socket.socketpair()
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unsent = bytearray()
        self._idle_since = time.monotonic()
        self.is_closed = False
        self.has_sent_all = False
        self.has_received_all = False

    def exchange(self) -> bool:
        """Pause, and then send and receive a batch if there is one. Returns whether one came."""
        pause = poll_interval(self._idle_since)
        if self._unsent or self.is_closed:
            time.sleep(pause)
        else:
            self._poll.poll(pause * 1000)
        self._gather()
        sent = self._send()
        received = self._receive()
        # A job's output does not speed polling up, or one that prints steadily would never rest.
        requests, responses = (received, sent) if self._on_node else (sent, received)
        if requests or responses >= _BULK_BYTES:
            self._idle_since = time.monotonic()
        return received > 0

    def close(self) -> None:
        self._socket.close()

    def _gather(self) -> None:
        """Take what the link has to send. Its windows bound how much that can be."""
        deadline = time.monotonic() + _GATHER_SECONDS
        while not self.is_closed and time.monotonic() < deadline:
            if not self._poll.poll(_BURST_MILLISECONDS):
                return
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(1 << 20)
            self._unsent += data
            self.is_closed = not data

    def _send(self) -> int:
        """Write a batch, unless the last is still unread. Returns the number of bytes written."""
        if self.has_sent_all or not (self._unsent or self.is_closed):
            return 0
        with self._outgoing.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                return 0
            header = _HEADER.pack(len(self._unsent), zlib.crc32(self._unsent), self.is_closed)
            size = file.write(header + self._unsent)
        self._unsent.clear()
        self.has_sent_all = self.is_closed
        return size

    def _receive(self) -> int:
        """Pass a whole batch on to the link, and erase it. Returns the number of bytes read."""
        batch = self._incoming.read_bytes()
        if len(batch) < _HEADER.size:
            return 0
        size, checksum, is_last = _HEADER.unpack_from(batch)
        data = batch[_HEADER.size :]
        if len(data) != size or zlib.crc32(data) != checksum or not (data or is_last):
            return 0
        os.truncate(self._incoming, 0)
        with suppress(ConnectionError):
            self._socket.sendall(data)
        self.has_received_all = is_last
        return len(batch)

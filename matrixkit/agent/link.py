"""Many socket connections over one wire that may be replaced at any moment, with nothing lost.

Frames are numbered and kept until the other end has acknowledged them. A new wire starts by sending
those again, and the receiver drops what it already has. Each channel has its own window, so a slow
reader holds up no other and memory stays bounded. Both ends run the same code.
"""

from __future__ import annotations

import itertools
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

# Kind, channel, the frame's number, the last number received, and the size of what follows.
_HEADER = struct.Struct(">BQQQI")
_CHUNK = 64 << 10
_HEARTBEAT_SECONDS = 0.4
# Well within a heartbeat, so that none is late.
_POLL_MILLISECONDS = 100
# A longer gap between two frames is an outage.
_GAP_SECONDS = 1.0


class _Kind(IntEnum):
    # Has no number. It shows that the sender is there, and carries its acknowledgement.
    HEARTBEAT = 0
    OPEN = 1
    DATA = 2
    # This many more bytes may be sent.
    CREDIT = 3
    # The sender has no more to say; the sender takes no more.
    END = 4
    REFUSED = 5


@dataclass
class _Channel:
    number: int
    socket: socket.socket
    # How many more bytes may be sent.
    credit: int
    inbox: bytearray = field(default_factory=bytearray)
    # Delivered, and not yet granted again.
    owed: int = 0
    reading: bool = True
    writing: bool = True
    ended: bool = False


class Link:
    """One end opens the channels; the other passes `accept`, which gives a socket for each."""

    def __init__(
        self,
        accept: Callable[[str], socket.socket] | None = None,
        *,
        window: int = 2 << 20,
        heartbeats: bool = True,
    ) -> None:
        """`window` is how many bytes of one channel may be on their way; both ends must agree.

        Without `heartbeats` an idle link sends nothing, and `silence` and `clock` mean nothing.
        """
        self._accept = accept
        self._window = window
        self._heartbeats = heartbeats
        self._channels: dict[int, _Channel] = {}
        self._numbers = itertools.count(1)
        self._unacknowledged: deque[tuple[int, _Kind, int, bytes]] = deque()
        self._last_sent = self._last_received = 0
        self._wire: socket.socket | None = None
        self._dropped = threading.Event()
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._heartbeat_at = 0.0
        # When the other end was last heard, and what `clock` read then.
        self._heard = (time.monotonic(), 0.0)
        self._lock = threading.Lock()
        self._closed = False
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def silence(self) -> float:
        """Seconds since the other end was last heard."""
        return time.monotonic() - self._heard[0]

    def clock(self) -> float:
        """Seconds, which stand still during an outage."""
        heard, reading = self._heard
        return reading + min(time.monotonic() - heard, _GAP_SECONDS)

    def open(self, purpose: str, end: socket.socket) -> None:
        """Join the socket, which is now the link's to close, to a new one at the other end."""
        with self._lock:
            if self._closed:
                end.close()
                return
            number = next(self._numbers)
            self._add(number, end)
            self._send(_Kind.OPEN, number, purpose.encode())
            self._wake_up()

    def attach(self, wire: socket.socket) -> threading.Event:
        """Go on over this wire, and close the last. The event is set once it is of no more use."""
        with self._lock:
            self._drop_wire()
            wire.setblocking(False)
            self._wire, self._dropped = wire, threading.Event()
            for frame in self._unacknowledged:
                self._write(*frame)
            self._heartbeat_at = 0.0
            if self._closed:
                self._drop_wire()
            self._wake_up()
            return self._dropped

    def close(self) -> None:
        """Every channel ends at once."""
        with self._lock:
            self._closed = True
            self._drop_wire()
            while self._channels:
                self._channels.popitem()[1].socket.close()
            self._wake_up()

    def _wake_up(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def _run(self) -> None:
        try:
            while not self._closed:
                self._step()
        finally:
            self.close()
            with self._lock:
                self._wake.close()
                self._waker.close()

    def _step(self) -> None:
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        handlers: dict[int, Callable[[], object]] = {
            self._wake.fileno(): partial(self._wake.recv, 4096)
        }
        with self._lock:
            for channel in self._channels.values():
                wanted = 0
                if channel.reading and channel.credit:
                    wanted |= select.POLLIN
                if channel.inbox:
                    wanted |= select.POLLOUT
                if wanted:
                    poll.register(channel.socket, wanted)
                    handlers[channel.socket.fileno()] = partial(self._serve, channel)
            if self._wire is not None:
                poll.register(self._wire, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
                handlers[self._wire.fileno()] = self._receive
        ready = poll.poll(_POLL_MILLISECONDS)
        with self._lock:
            for descriptor, _ in ready:
                handlers[descriptor]()
            self._transmit()

    def _add(self, number: int, end: socket.socket) -> None:
        end.setblocking(False)
        self._channels[number] = _Channel(number, end, self._window)

    def _serve(self, channel: _Channel) -> None:
        if channel.number not in self._channels:
            return
        self._deliver(channel)
        if channel.reading and channel.credit:
            data = _read(channel.socket, min(channel.credit, _CHUNK))
            if data is not None:
                channel.credit -= len(data)
                channel.reading = bool(data)
                self._send(_Kind.DATA if data else _Kind.END, channel.number, data)
        self._close_if_done(channel)

    def _deliver(self, channel: _Channel) -> None:
        try:
            if channel.inbox:
                size = channel.socket.send(channel.inbox)
                del channel.inbox[:size]
                channel.owed += size
            if channel.ended and channel.writing and not channel.inbox:
                channel.writing = False
                channel.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError:
            channel.writing = False
            channel.inbox.clear()
            self._send(_Kind.REFUSED, channel.number)
        if channel.owed >= self._window // 4:
            self._send(_Kind.CREDIT, channel.number, b"%d" % channel.owed)
            channel.owed = 0

    def _close_if_done(self, channel: _Channel) -> None:
        if not channel.reading and not channel.writing:
            del self._channels[channel.number]
            channel.socket.close()

    def _send(self, kind: _Kind, channel: int, body: bytes = b"") -> None:
        self._last_sent += 1
        self._unacknowledged.append((self._last_sent, kind, channel, body))
        self._write(self._last_sent, kind, channel, body)

    def _write(self, number: int, kind: _Kind, channel: int, body: bytes) -> None:
        if self._wire is not None:
            self._outgoing += _HEADER.pack(kind, channel, number, self._last_received, len(body))
            self._outgoing += body

    def _transmit(self) -> None:
        if self._heartbeats and not self._outgoing and time.monotonic() >= self._heartbeat_at:
            self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS
            self._write(0, _Kind.HEARTBEAT, 0, b"")
        if self._wire is not None and self._outgoing:
            try:
                del self._outgoing[: self._wire.send(self._outgoing)]
            except BlockingIOError:
                pass
            except OSError:
                self._drop_wire()

    def _receive(self) -> None:
        if self._wire is None:
            return
        data = _read(self._wire, 1 << 20)
        if data is None:
            return
        if not data:
            self._drop_wire()
            return
        self._heard = (time.monotonic(), self.clock())
        self._incoming += data
        while len(self._incoming) >= _HEADER.size:
            kind, channel, number, acknowledged, size = _HEADER.unpack_from(self._incoming)
            if size > _CHUNK or number > self._last_received + 1:
                # Something else has written into the stream. A new wire starts cleanly.
                self._drop_wire()
                return
            end = _HEADER.size + size
            if len(self._incoming) < end:
                return
            body = bytes(self._incoming[_HEADER.size : end])
            del self._incoming[:end]
            while self._unacknowledged and self._unacknowledged[0][0] <= acknowledged:
                self._unacknowledged.popleft()
            if number > self._last_received:
                self._last_received = number
                self._handle(kind, channel, body)

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == _Kind.OPEN and self._accept is not None:
            self._add(number, self._accept(body.decode()))
        channel = self._channels.get(number)
        if channel is None:
            return
        if kind == _Kind.DATA and channel.writing:
            channel.inbox += body
        elif kind == _Kind.CREDIT:
            channel.credit += int(body)
        elif kind == _Kind.END:
            channel.ended = True
        elif kind == _Kind.REFUSED:
            channel.reading = False
        self._deliver(channel)
        self._close_if_done(channel)

    def _drop_wire(self) -> None:
        if self._wire is not None:
            self._wire.close()
        self._wire = None
        self._incoming.clear()
        self._outgoing.clear()
        self._dropped.set()


def _read(source: socket.socket, size: int) -> bytes | None:
    """None if nothing has come yet. Empty at the end, whatever ended it."""
    try:
        return source.recv(size)
    except BlockingIOError:
        return None
    except OSError:
        return b""

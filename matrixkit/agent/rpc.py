"""Remote calls over a `Link`, whether that runs through an SSH connection or through shared files.

Each call has a channel of its own, and ends with one response: a result or an error. A stream is a
call whose two ends also exchange messages before that. A message is bytes, or JSON that holds only
registered types. With pickle, any cell on the other machine could run code on this one.
"""

from __future__ import annotations

import dataclasses
import json
import select
import socket
import struct
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from matrixkit.agent.link import Link

T = TypeVar("T")

# A message's kind, and the size of its body.
_HEADER = struct.Struct(">cI")
_BYTES = b"b"
_JSON = b"j"
_COMPRESSED_JSON = b"z"
# Text for the user, which may come between any two messages.
_NOTE = b"n"
_COMPRESS_ABOVE = 8192
# The purpose by which the link knows these channels.
_RPC = "rpc"


class ChannelClosedError(Exception):
    """The other end has closed the channel, or is out of reach for good."""


class RemoteCrashError(Exception):
    """A bug struck at the other end. Its traceback is this error's cause."""

    def __init__(self, summary: str, remote_traceback: str) -> None:
        super().__init__(summary)
        self.remote_traceback = remote_traceback
        self.__cause__ = Exception(f"on {summary}\n\n{remote_traceback}")

    @classmethod
    def of(cls, error: BaseException) -> RemoteCrashError:
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        return cls(f"{socket.gethostname()}: {type(error).__name__}: {error}", "".join(lines))


_encoders: dict[type, Callable[[Any], Iterable[Any]]] = {}
_decoders: dict[str, Callable[..., Any]] = {}


def register(
    kind: type, to_parts: Callable[[Any], Iterable[Any]], from_parts: Callable[..., Any]
) -> None:
    """Let values of a type travel. A subclass that is not registered arrives as this type."""
    _encoders[kind] = to_parts
    _decoders[kind.__name__] = from_parts


def register_dataclass(kind: type[T]) -> type[T]:
    """Let a dataclass travel. It can be used as a decorator."""

    def to_parts(value: Any) -> list[Any]:
        return [getattr(value, field.name) for field in dataclasses.fields(value)]

    register(kind, to_parts, kind)
    return kind


def _os_error_parts(error: OSError) -> tuple[int | None, str, str | None]:
    path = None if error.filename is None else str(error.filename)
    return error.errno, error.strerror or str(error), path


register(list, iter, lambda *items: list(items))
register(tuple, iter, lambda *items: items)
register(set, iter, lambda *items: set(items))
register(Path, lambda path: [str(path)], Path)
register(OSError, _os_error_parts, OSError)
register(RemoteCrashError, lambda crash: [str(crash), crash.remote_traceback], RemoteCrashError)


def _registered_type(value: object) -> type | None:
    for kind in type(value).__mro__:
        if kind in _encoders:
            return kind
    return None


def _encode(value: Any) -> Any:
    """Make a value fit for JSON. A registered type becomes a list that starts with its name."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    kind = _registered_type(value)
    if kind is None:
        raise TypeError(f"{type(value).__name__} is not registered for remote calls")
    return [kind.__name__, *map(_encode, _encoders[kind](value))]


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decode(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    name, *parts = value
    if name not in _decoders:
        raise TypeError(f"{name} is not registered for remote calls")
    return _decoders[name](*map(_decode, parts))


class Channel:
    """Messages on one socket."""

    def __init__(self, end: socket.socket, note: Callable[[str], None] = lambda _: None) -> None:
        self._socket = end
        self._note = note

    def send(self, message: Any) -> None:
        kind, body = _BYTES, message
        if not isinstance(message, bytes):
            kind, body = _JSON, json.dumps(_encode(message)).encode()
            if len(body) > _COMPRESS_ABOVE:
                kind, body = _COMPRESSED_JSON, zlib.compress(body, 1)
        self._write(kind, body)

    def send_note(self, text: str) -> None:
        self._write(_NOTE, text.encode(errors="replace"))

    def receive(self) -> Any:
        """Wait for the next message. One that is an error is raised."""
        while True:
            kind, size = _HEADER.unpack(self._read(_HEADER.size))
            body = self._read(size)
            if kind != _NOTE:
                break
            self._note(body.decode(errors="replace"))
        if kind == _BYTES:
            return body
        if kind == _COMPRESSED_JSON:
            body = zlib.decompress(body)
        message = _decode(json.loads(body))
        if isinstance(message, Exception):
            raise message
        return message

    def chunks(self) -> Iterator[bytes]:
        """Receive bytes, up to an empty message."""
        return iter(self.receive, b"")

    def readable_within(self, seconds: float) -> bool:
        """Whether the other end sends something, or closes the channel, in that time."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def close(self) -> None:
        """Close it, from any thread. One that is waiting for a message gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _write(self, kind: bytes, body: bytes) -> None:
        try:
            self._socket.sendall(_HEADER.pack(kind, len(body)) + body)
        except OSError:
            raise ChannelClosedError from None

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            except OSError:
                raise ChannelClosedError from None
            if not part:
                raise ChannelClosedError
            data += part
        return data


class Client:
    """The calling side. A call runs once, however often the link's wire is replaced meanwhile."""

    def __init__(
        self, link: Link, lost: Callable[[], BaseException], note: Callable[[str], None]
    ) -> None:
        """`lost` says why a call got no response, and `note` gets the other end's notes."""
        self._link = link
        self.lost = lost
        self.note = note

    def call(self, method: str, *arguments: Any) -> Any:
        with self.stream(method, *arguments) as channel:
            return channel.receive()

    def try_call(self, method: str, *arguments: Any) -> Any:
        """Call a method, and return None if the other end is lost."""
        with closing(self.open(method, *arguments)) as channel, suppress(ChannelClosedError):
            return channel.receive()
        return None

    def notify(self, method: str, *arguments: Any) -> None:
        """Call a method without waiting for it."""
        self.open(method, *arguments).close()

    @contextmanager
    def stream(self, method: str, *arguments: Any) -> Iterator[Channel]:
        """Call a method, and keep its channel for the length of a block."""
        try:
            with closing(self.open(method, *arguments)) as channel:
                yield channel
        except ChannelClosedError:
            raise self.lost() from None

    def open(self, method: str, *arguments: Any) -> Channel:
        """Send a request on a new channel, which is the caller's to close."""
        ours, theirs = socket.socketpair()
        self._link.open(_RPC, theirs)
        channel = Channel(ours, self.note)
        # The first `receive` finds that out too.
        with suppress(ChannelClosedError):
            channel.send((method, arguments))
        return channel


class Server:
    """The dispatching side. Each call runs on a thread of its own."""

    def __init__(self) -> None:
        self._methods: dict[str, Callable[..., Any]] = {}
        self._streams: set[str] = set()
        # The calls under way.
        self._channels: dict[threading.Thread, Channel] = {}
        self._crash: RemoteCrashError | None = None

    def expose(
        self, prefix: str, service: object, calls: Iterable[str] = (), streams: Iterable[str] = ()
    ) -> None:
        """Let these methods be called as `prefix.name`. Streams get their channel first."""
        for name in calls:
            self._methods[f"{prefix}.{name}"] = getattr(service, name)
        for name in streams:
            self._methods[f"{prefix}.{name}"] = getattr(service, name)
            self._streams.add(f"{prefix}.{name}")

    def accept(self, purpose: str) -> socket.socket:
        """Serve one call on a new socket, and return its other end. `Link` takes this function."""
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        thread = threading.Thread(target=self._serve, args=(channel,), daemon=True)
        self._channels[thread] = channel
        thread.start()
        return theirs

    def note(self, text: str) -> None:
        """Tell the user something, from the thread that serves a call."""
        with suppress(ChannelClosedError):
            self._channels[threading.current_thread()].send_note(text)

    def keep_crash(self, raised: threading.ExceptHookArgs) -> None:
        """Answer all later calls with this crash of another thread. For `threading.excepthook`."""
        if raised.exc_value and not self._crash:
            self._crash = RemoteCrashError.of(raised.exc_value)

    def respond(self, channel: Channel, response: object) -> None:
        channel.send(self._crash or response)

    def join(self, deadline: float) -> bool:
        """Wait for the calls under way, until that monotonic time. Returns whether all ended."""
        threads = list(self._channels)
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)

    def _serve(self, channel: Channel) -> None:
        with closing(channel), suppress(ChannelClosedError):
            try:
                self.respond(channel, self._dispatch(channel))
            except ChannelClosedError:
                raise
            except Exception as error:
                is_expected = _registered_type(error) is not None
                self.respond(channel, error if is_expected else RemoteCrashError.of(error))
        del self._channels[threading.current_thread()]

    def _dispatch(self, channel: Channel) -> Any:
        method, arguments = channel.receive()
        if method not in self._methods:
            raise LookupError(f"{method} may not be called remotely")
        if method in self._streams:
            return self._methods[method](channel, *arguments)
        return self._methods[method](*arguments)

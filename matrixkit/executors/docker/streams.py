"""Two-way connections to a container, through docker-py's and requests' public API."""

from __future__ import annotations

import io
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Streams:
    """Opens the connections of one client."""

    def __init__(self, api: Any) -> None:
        self._opening = threading.local()
        api.hooks["response"].append(self._keep)

    def open(self, request: Callable[[], Any]) -> Stream:
        """`request` is a call of docker-py's that returns a socket."""
        responses: list[Any] = []
        self._opening.responses = responses
        try:
            return Stream(request(), responses)
        finally:
            del self._opening.responses

    def _keep(self, response: Any, **_: Any) -> None:
        if hasattr(self._opening, "responses"):
            self._opening.responses.append(response)


class Stream:
    def __init__(self, given: Any, responses: list[Any]) -> None:
        # For a plain socket docker-py gives a file that can only be read. Over TLS, SSH or a
        # named pipe, what it gives has a socket's methods.
        self.socket: Any = _duplicate(given) if isinstance(given, io.RawIOBase) else given
        self.socket.settimeout(None)
        # The response goes first, or Python 3.13 prints a traceback when it collects that.
        self._parts = (*responses, given, self.socket)

    def close(self) -> None:
        with suppress(OSError, AttributeError):
            self.socket.shutdown(socket.SHUT_RDWR)
        for part in self._parts:
            with suppress(OSError, ValueError):
                part.close()


def hang_up(response: Any) -> None:
    """End a response that another thread is reading, if it comes over a socket."""
    with suppress(OSError, ValueError, AttributeError), _duplicate(response.raw) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def _duplicate(file: Any) -> socket.socket:
    # The family matters only to calls that take or give an address.
    return socket.fromfd(file.fileno(), socket.AF_INET, socket.SOCK_STREAM)

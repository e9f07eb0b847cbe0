"""This machine's engine at a TCP address on loopback, as a remote one would be."""

import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from support import images, needs


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, engine_socket):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.engine_socket = engine_socket
        self.address = f"tcp://127.0.0.1:{self.server_address[1]}"
        # All that clients have said.
        self.sent = bytearray()
        # A request that holds this text waits for `let_through`.
        self.holding = None
        self.let_through = threading.Event()

    def hear(self, data):
        self.sent += data
        if self.holding and self.holding in data:
            self.let_through.wait()

    def verify_request(self, request, client_address):
        """Whoever reaches an engine controls the machine, so other users are turned away."""
        ends = [f"0100007F:{address[1]:04X}" for address in (client_address, self.server_address)]
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        return any(row[1:4] == [*ends, "01"] and int(row[7]) == os.getuid() for row in rows)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self.server.engine_socket)
            back = threading.Thread(target=_copy, args=(engine, self.request, len))
            back.start()
            _copy(self.request, engine, self.server.hear)
            back.join()


def _copy(source, target, hear):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            hear(data)
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@contextmanager
def engine_over_tcp():
    path = getattr(images.engine().api.get_adapter("http+docker://"), "socket_path", None)
    if path is None or not os.path.exists("/proc/net/tcp"):
        needs.lacking("the engine is not behind a socket on Linux")
    with _Relay(path) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.let_through.set()
            relay.shutdown()

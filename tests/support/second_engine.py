"""Another machine's engine: its store starts empty, and it reaches only what a test lets it."""

import ctypes
import fcntl
import re
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from docker.errors import APIError

from support.own_engine import OwnEngine

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
# Manifests and configs are smaller, so an answer of this size is a layer.
_PART_OF_A_LAYER = 100_000


class SecondEngine(OwnEngine):
    def __init__(self, megabytes=512):
        super().__init__()
        assert self._do(f"mount -o remount,size={megabytes}m /run")
        self._routes = []
        self.empty()

    def route_to(self, address):
        """Let the engine reach a server on this machine's loopback, at the same address."""
        # A thread of its own, as it stays in the engine's network namespace.
        with ThreadPoolExecutor(1) as thread:
            route = thread.submit(self._listen, int(address.rpartition(":")[2])).result()
        threading.Thread(target=route.serve_forever, args=(0.05,), daemon=True).start()
        self._routes.append(route)
        return route

    def _listen(self, port):
        with open(f"/proc/{self._shell.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP))
        return Route(port)

    def empty(self):
        api = self.client.api
        while found := api.images(all=True, quiet=True):
            for image in found:
                with suppress(APIError):
                    api.remove_image(image, force=True)

    def close(self):
        for route in self._routes:
            route.mend()
            route.shutdown()
            route.server_close()
        super().close()


class Route(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Connection)
        # The method and path of each request.
        self.requests = []
        # "hangs" or "dies", in the middle of a layer. It then answers nobody.
        self.fault = None
        self.has_stopped = False
        self.mended = threading.Event()

    def mend(self):
        self.fault, self.has_stopped = None, False
        self.mended.set()
        self.mended = threading.Event()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        route = self.server
        if route.has_stopped:
            self._stop()
            return
        with suppress(OSError), socket.create_connection(route.server_address) as server:
            threading.Thread(target=self._forward, args=(server,), daemon=True).start()
            answered = 0
            while data := server.recv(1 << 16):
                answered += len(data)
                if route.fault and answered > _PART_OF_A_LAYER:
                    route.has_stopped = True
                    self._stop()
                    return
                self.request.sendall(data)

    def _stop(self):
        if self.server.fault == "hangs":
            self.server.mended.wait()

    def _forward(self, server):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                if request := re.match(rb"([A-Z]+ /\S*) HTTP", data):
                    self.server.requests.append(request[1].decode())
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)

"""The SSH host's Docker engine. All but these calls reach it through a tunnel."""

from __future__ import annotations

import http.client
import json
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.executors.host import trees
from matrixkit.model.errors import UnavailableError

_DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_REMOVAL_SECONDS = 20.0
_ATTACH = re.compile(rb"POST \S*/containers/\w+/attach[? ]")
_CHUNK = 1 << 18


class EngineService:
    def __init__(self, source: Mirror, folder: str) -> None:
        """`folder` is for output that the link has not taken yet, since /tmp may be too small."""
        self._source = source
        self._folder = folder
        self._address = os.environ.get("DOCKER_HOST") or _DEFAULT_ADDRESS
        self._label: str | None = None

    def open(self, machine: str, label: str) -> None:
        """Check that the engine answers. Containers with this label go when the agent does."""
        try:
            self._connect().close()
        except OSError as error:
            problem = f"no Docker engine answers on {machine} at {self._address}: {error.strerror}"
            fix = "start Docker there, or remove image to run without a container"
            if isinstance(error, PermissionError):
                fix = "add the SSH user to the group that may use the engine"
            raise UnavailableError(problem, fix, cause="daemon") from None
        self._label = label

    def tunnel(self, link: socket.socket) -> None:
        with link, suppress(OSError):
            _Tunnel(self._connect(), link, self._folder).run()

    def put(
        self, container: str, key: str, prefix: str, owner: tuple[int, int], folders: list[str]
    ) -> str | None:
        """Copy mirrored files in, so that they cross the network once. Returns any refusal."""
        archive = self._source.files(key).archive(prefix, owner, folders)
        status, said = self._request(
            "PUT", f"/containers/{container}/archive?path=/", archive, None
        )
        return None if status == http.client.OK else said

    def lacks(self, path: str) -> bool:
        try:
            os.stat(path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def has_foreign_files(self, folder: Path) -> bool:
        return trees.has_foreign_files(folder)

    def remove_containers(self) -> bool:
        """Remove the run's containers once their jobs have had time to end. False if any stay."""
        if self._label is None:
            return True
        listing = "/containers/json?filters=" + quote(json.dumps({"label": [self._label]}))
        started = time.monotonic()
        with suppress(OSError, ValueError, TypeError):
            while left := json.loads(self._request("GET", f"{listing}&all=1")[1]):
                waited = time.monotonic() - started
                if waited > _REMOVAL_SECONDS:
                    return False
                for each in left:
                    if each["State"] != "running" or waited > GRACE_SECONDS + 1:
                        self._request("DELETE", f"/containers/{each['Id']}?force=1&v=1")
                time.sleep(0.1)
            return True
        return False

    def _connect(self) -> socket.socket:
        if not self._address.startswith("unix://"):
            raise OSError(0, "only a unix:// address can be used")
        engine = socket.socket(socket.AF_UNIX)
        try:
            engine.connect(self._address.removeprefix("unix://"))
        except OSError:
            engine.close()
            raise
        return engine

    def _request(
        self,
        method: str,
        path: str,
        body: Iterable[bytes] | None = None,
        seconds: float | None = _REMOVAL_SECONDS,
    ) -> tuple[int, str]:
        with closing(http.client.HTTPConnection("docker")) as connection:
            connection.sock = self._connect()
            connection.sock.settimeout(seconds)
            # An engine that refuses an archive may not read it to its end.
            with suppress(BrokenPipeError):
                connection.request(method, path, body)
            try:
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
            except http.client.HTTPException as error:
                raise ConnectionError(0, repr(error)) from None


class _Tunnel:
    """One connection from the orchestrator to the engine.

    It takes a container's output as fast as it comes, however slow or broken the link is.
    Two seconds after a container has ended, the engine drops what its client has not read.
    """

    def __init__(self, engine: socket.socket, link: socket.socket, folder: str) -> None:
        self._engine = engine
        self._link = link
        self._folder = folder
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
                        self._written += size
                        data = data[size:]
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

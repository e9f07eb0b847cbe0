"""The SSH host's Docker engine. All but these calls reach it through a tunnel."""

from __future__ import annotations

import http.client
import json
import os
import re
import select
import socket
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.agent.threads import in_thread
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
        """Join one of the orchestrator's connections to the engine, until either ends it."""
        with link, suppress(OSError), self._connect() as engine:
            attached = threading.Event()
            requests = in_thread(lambda: _carry_requests(link, engine, attached))
            with suppress(OSError):
                while data := engine.recv(_CHUNK):
                    link.sendall(data)
                    if attached.is_set():
                        _carry_output(engine, link, self._folder)
                        break
            for end in (link, engine):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            requests.result()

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
        return trees.is_missing(path)

    def has_foreign_files(self, folder: Path) -> bool:
        return trees.has_foreign_files(folder)

    def remove_containers(self) -> bool:
        """Remove the run's containers once their jobs have had time to end. False if any stay."""
        if self._label is None:
            return True
        ours = "filters=" + quote(json.dumps({"label": [self._label]}))
        started = time.monotonic()
        with suppress(OSError, ValueError, TypeError):
            while left := json.loads(self._request("GET", f"/containers/json?{ours}&all=1")[1]):
                waited = time.monotonic() - started
                if waited > _REMOVAL_SECONDS:
                    return False
                for each in left:
                    if each["State"] != "running" or waited > GRACE_SECONDS + 1:
                        self._request("DELETE", f"/containers/{each['Id']}?force=1&v=1")
                time.sleep(0.1)
            self._remove_networks(ours)
            return True
        return False

    def _remove_networks(self, filters: str) -> None:
        """One that stays holds no device, and the next run removes it."""
        with suppress(OSError, ValueError, TypeError):
            for each in json.loads(self._request("GET", f"/networks?{filters}")[1]):
                self._request("DELETE", f"/networks/{each['Id']}")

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


def _carry_requests(link: socket.socket, engine: socket.socket, attached: threading.Event) -> None:
    with suppress(OSError):
        while data := link.recv(_CHUNK):
            if _ATTACH.match(data):
                attached.set()
            engine.sendall(data)
    engine.shutdown(socket.SHUT_WR)


def _carry_output(engine: socket.socket, link: socket.socket, folder: str) -> None:
    """Take a container's output as fast as it comes, however slow or broken the link is.

    Two seconds after a container has ended, the engine drops what its client has not read.
    """
    # The backlog has no name, so that no one finds the output, with its secrets, unmasked.
    with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
        backlog = file.fileno()
        written = sent = 0
        has_ended = False
        while sent < written or not has_ended:
            poll = select.poll()
            if not has_ended:
                poll.register(engine, select.POLLIN)
            if sent < written:
                poll.register(link, select.POLLOUT)
            ready = dict(poll.poll())
            if engine.fileno() in ready:
                size = 0
                # With a full disk the exit status is cut off too, so the attempt is an error.
                with suppress(OSError):
                    data = engine.recv(_CHUNK)
                    if os.pwrite(backlog, data, written) == len(data):
                        size = len(data)
                written += size
                has_ended = not size
            if link.fileno() in ready:
                with suppress(BlockingIOError):
                    data = os.pread(backlog, min(_CHUNK, written - sent), sent)
                    sent += link.send(data, socket.MSG_DONTWAIT)
            if sent == written:
                written = sent = 0

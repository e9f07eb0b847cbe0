"""The SSH host's Docker engine. All but these calls reach it through a tunnel."""

from __future__ import annotations

import http.client
import json
import os
import socket
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.backends.ssh.remote_host.tunnel import Tunnel
from matrixkit.executors.host import trees
from matrixkit.model.errors import UnavailableError

_DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_REMOVAL_SECONDS = 20.0


class EngineService:
    def __init__(self, source: Mirror, folder: str) -> None:
        """`folder` is for output that the link has not taken yet, since /tmp may be too small."""
        self._source = source
        self._folder = folder
        self._address = os.environ.get("DOCKER_HOST") or _DEFAULT_ADDRESS
        self._label: str | None = None

    def open(self, machine: str, label: str) -> None:
        """Containers with this label are the run's, and go when the agent does."""
        try:
            self._connect().close()
        except OSError as error:
            raise UnavailableError(
                f"no Docker engine answers on {machine} at {self._address}: {error.strerror}",
                "add the SSH user to the group that may use the engine"
                if isinstance(error, PermissionError)
                else "start Docker there, or remove image to run without a container",
                cause="daemon",
            ) from None
        self._label = label

    def tunnel(self, link: socket.socket) -> None:
        with link, suppress(OSError):
            Tunnel(self._connect(), link, self._folder).run()

    def put(
        self, container: str, key: str, prefix: str, owner: tuple[int, int], folders: list[str]
    ) -> str | None:
        """Copy mirrored files in, so that they cross the network once. Returns any refusal."""
        archive = self._source.files(key).archive(prefix, owner, folders)
        status, said = self._ask("PUT", f"/containers/{container}/archive?path=/", archive, None)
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
        """Whether none is left. Their supervisors first get the time to end the jobs."""
        if self._label is None:
            return True
        listing = "/containers/json?filters=" + quote(json.dumps({"label": [self._label]}))
        started = time.monotonic()
        with suppress(OSError, ValueError, TypeError):
            while left := json.loads(self._ask("GET", f"{listing}&all=1")[1]):
                if (waited := time.monotonic() - started) > _REMOVAL_SECONDS:
                    return False
                for each in left:
                    if each["State"] != "running" or waited > GRACE_SECONDS + 1:
                        self._ask("DELETE", f"/containers/{each['Id']}?force=1&v=1")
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

    def _ask(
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

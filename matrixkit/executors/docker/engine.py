"""The connection to a Docker engine, and its errors in users' terms."""

from __future__ import annotations

import io
import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import urllib3.exceptions
from docker.errors import APIError, DockerException, NotFound

from matrixkit.agent.identity import (
    has_died_here,
    is_provably_dead,
    own_identity,
    sees_containers_of,
    sees_every_process,
)
from matrixkit.executors.host import trees
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.text import one_line
from matrixkit.source.frozen import Files

_log = logging.getLogger(__name__)
LABEL = "matrixkit"
# Everything that docker-py lets through. requests' errors are OSErrors.
ENGINE_ERRORS = (DockerException, OSError, urllib3.exceptions.HTTPError)
# Committing or removing a container with many gigabytes of changes takes minutes.
_CALL_SECONDS = 1800
_CONNECT_SECONDS = 20
# For the one request that does not name it.
_ANY_API_VERSION = "1.44"
_GPU_TOOLKIT = "install the NVIDIA Container Toolkit and restart the engine"
_KNOWN_FAULTS = (
    ("no space left on device", "disk", "free space for the engine, as with 'matrixkit clean'"),
    ("could not select device driver", "device", _GPU_TOOLKIT),
    ("failed to discover gpu vendor", "device", _GPU_TOOLKIT),
    ("cdi device injection failed", "device", "run 'nvidia-ctk cdi generate' again"),
    ("unresolvable cdi devices", "device", "run 'nvidia-ctk cdi generate' again"),
    ("unsatisfied condition: cuda", "device", "update the driver, or use an older CUDA image"),
    ("nvidia-container-cli", "device", "check that nvidia-smi works on this machine"),
    ("error gathering device information", "device", "check the device's driver and files"),
    ("unable to apply caps", "daemon", "this engine cannot grant privileged or cap_add; remove it"),
    ("no such image", "daemon", "run it again: the image was removed while this run needed it"),
    ('exec: "sh"', "image", "use an image that has a shell"),
)

# In runc's words, and in crun's. Asked for one limit, Podman 4 raises others too.
_MEMLOCK_REFUSED = re.compile(r"error setting rlimit|setrlimit .RLIMIT_")
_MISSING_MOUNT = re.compile(r"bind source path does not exist: (.*)", re.DOTALL)


class MissingMountError(MachineError):
    """The engine's machine does not have the `source` of a mount."""

    def __init__(self, problem: str, source: str) -> None:
        super().__init__(problem, "create the folder, or correct mounts", cause="mount")
        self.source = source


class MemlockError(MachineError):
    """The engine may not raise a container's limits, as that on locked memory."""


class Engine:
    """The one that DOCKER_HOST names. A subclass can stand for another machine's."""

    # Its major and minor version, if Podman is what answers.
    podman_version: tuple[int, ...] | None = None
    # Whether a container has failed to start with unlimited locked memory.
    refuses_memlock = False

    def __init__(self, address: str | None = None) -> None:
        self.address = address or os.environ.get("DOCKER_HOST") or "its default address"
        try:
            self.version = self._ask_version()
            self.client = self.connect(version=self.version["ApiVersion"])
        except ENGINE_ERRORS as error:
            fix = "start Docker or correct DOCKER_HOST; host: true runs without a container"
            if "Permission denied" in str(error):
                fix = "add this user to the group that may use the engine"
            problem = f"no Docker engine answers at {self.address}: {root_cause(error)}"
            raise UnavailableError(problem, fix, cause="daemon") from None
        self.api = self.client.api
        self.api.timeout = _CALL_SECONDS
        # Searching the environment for a proxy, which a socket cannot use, is a third of a call.
        self.api.trust_env = not self.is_local
        # Containers that could not be removed when their job ended.
        self.lost: set[str] = set()
        # The responses to the request with which this thread is opening a stream.
        self._opening = threading.local()
        self.api.hooks["response"].append(self._keep_response)
        for component in self.version.get("Components") or ():
            if component["Name"] == "Podman Engine":
                self.podman_version = tuple(map(int, re.findall(r"\d+", component["Version"])[:2]))
        # Tells the user something, once.
        self.note: Callable[[str], None] = lambda _: None

    def _ask_version(self) -> dict[str, Any]:
        """Ask for the version. docker-py would ask the same, and keep only part of the answer."""
        with self.connect(version=_ANY_API_VERSION, timeout=_CONNECT_SECONDS).api as api:
            answer = api.version(api_version=False)
        if not isinstance(answer, dict) or "ApiVersion" not in answer:
            raise DockerException("what answers there gives no API version")
        return answer

    def connect(self, **options: Any) -> docker.DockerClient:
        return docker.from_env(**options)

    def cli_variables(self) -> dict[str, str]:
        """Return what leads the `docker` command to this very engine. An empty one is unset."""
        if not os.environ.get("DOCKER_HOST"):
            context = docker.ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
            return {"DOCKER_CONTEXT": context.name if context else "default"}
        # docker-py also takes DOCKER_CERT_PATH alone as a wish for TLS.
        uses_tls = self.api.base_url.startswith("https:")
        return {"DOCKER_CONTEXT": "default", "DOCKER_TLS": "1" if uses_tls else ""}

    @property
    def owner(self) -> str:
        """The process without which this run's containers are left-overs."""
        return own_identity()

    def is_dead(self, owner: str) -> bool:
        return is_provably_dead(owner) if self.is_local else has_died_here(owner)

    def containers_have_ended(self) -> bool:
        """Whether this machine's processes show that, without a word from the engine."""
        return self.is_local and sees_every_process() and not sees_containers_of(self.owner)

    def lacks(self, path: str) -> bool:
        """Whether the engine's machine is known not to have this file or folder."""
        return self.is_local and trees.is_missing(path)

    def has_foreign_files(self, folder: Path) -> bool:
        return trees.has_foreign_files(folder)

    def image(self, reference: str) -> dict[str, Any] | None:
        with self.doing(f"look up the image {reference}"):
            try:
                return dict(self.api.inspect_image(reference))
            except APIError as error:
                # The first is the answer while the image is being removed.
                absent = re.search(r"layer does not exist|invalid reference format", str(error))
                if isinstance(error, NotFound) or absent:
                    return None
                raise

    def open_stream(self, request: Callable[[], Any]) -> Stream:
        """Open a two-way connection. `request` is a call of docker-py's that returns a socket."""
        responses: list[Any] = []
        self._opening.responses = responses
        try:
            return Stream(request(), responses)
        finally:
            del self._opening.responses

    def _keep_response(self, response: Any, **_: Any) -> None:
        if hasattr(self._opening, "responses"):
            self._opening.responses.append(response)

    def image_config(self, image_id: str) -> dict[str, Any]:
        with self.doing("look at the image"):
            return self.api.inspect_image(image_id)["Config"] or {}

    def put_files(
        self, container: str, files: Files, prefix: str, owner: tuple[int, int], folders: list[str]
    ) -> None:
        self.put(container, files.archive(prefix, owner, folders))

    def put(self, container: str, archive: Iterable[bytes], what: str = "the source") -> None:
        _log.debug("the engine copies %s into container %.12s", what, container)
        with self.doing(f"copy {what} in"):
            self.api.put_archive(container, "/", archive)

    @property
    def is_local(self) -> bool:
        """Whether a path here is likely to mean the same to the engine."""
        return self.api.base_url in ("http+docker://localhost", "http+docker://localnpipe")

    @cached_property
    def info(self) -> dict[str, Any]:
        return dict(self.api.info())

    @property
    def has_containerd_store(self) -> bool:
        return "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))

    @property
    def gives_all_images_digests(self) -> bool:
        """Whether even an image that no registry knows has RepoDigests."""
        return self.has_containerd_store or self.podman_version is not None

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            raise engine_error(what, str(error.explanation or error)) from None
        except ENGINE_ERRORS as error:
            raise MachineError(
                f"the Docker engine at {self.address} stopped answering: {root_cause(error)}",
                "check the engine's own log, and start it again",
                cause="daemon",
                transient=True,
            ) from None


def full_id(image_id: str) -> str:
    """Add the algorithm, which some of Podman's answers leave out."""
    return f"sha256:{image_id}" if image_id and ":" not in image_id else image_id


def engine_error(what: str, explanation: str) -> MachineError:
    problem = f"the Docker engine could not {what}: {one_line(explanation, 500)}"
    if _MEMLOCK_REFUSED.search(explanation):
        fix = "lower docker.ulimits, or raise the engine's own, as with LimitMEMLOCK=infinity"
        return MemlockError(problem, fix, cause="daemon")
    if missing := _MISSING_MOUNT.search(explanation):
        return MissingMountError(problem, missing[1])
    for text, cause, fix in _KNOWN_FAULTS:
        if text in explanation.lower():
            return MachineError(problem, fix, cause=cause)
    return MachineError(problem, cause="daemon")


def removed_meanwhile() -> MachineError:
    """For an image that another run, or `docker image prune`, took before it had our tag."""
    problem = "another program removed an image from the engine while it was needed"
    return MachineError(problem, "run it again", cause="daemon", transient=True)


def root_cause(error: BaseException) -> str:
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)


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

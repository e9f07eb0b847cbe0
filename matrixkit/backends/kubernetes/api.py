"""The API server, through the official client. Objects are plain JSON, as users' patches are."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import urllib3.exceptions
import websocket
from kubernetes import client, config
from kubernetes.stream import stream

from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.text import one_line

T = TypeVar("T")
Object = dict[str, Any]
# Longer than a pod outlives its last heartbeat, so no work is given up that could still be had.
PATIENCE_SECONDS = 60.0
_ANSWER_SECONDS = 15.0
_WATCH_SECONDS = 120
_PATHS = {"jobs": "/apis/batch/v1", "pods": "/api/v1", "events": "/api/v1"}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
STDIN, STDOUT, STDERR, STATUS, RESIZE, CLOSE = 0, 1, 2, 3, 4, 255
_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError, websocket.WebSocketException)
ROLE_FIX = "log in again, or give this account the Role in the manual's page on Kubernetes"


class ApiError(MachineError):
    def __init__(self, what: str, why: str, status: int = 0) -> None:
        """A `status` of 0 means that there was no answer."""
        fix = (
            ROLE_FIX if status in (401, 403) else "check the cluster, and kubernetes in the config"
        )
        transient = status in (0, 408, 429) or status >= 500
        problem = f"cannot {what}: {one_line(why, 500)}"
        super().__init__(problem, fix, cause="kubernetes", transient=transient)
        self.status = status


def patiently(work: Callable[[], T], stop: threading.Event) -> T:
    """Do work that is safe to repeat, again and again while the API server is away."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return work()
        except ApiError as error:
            if not error.transient or time.monotonic() > deadline or stop.wait(1.0):
                raise


class Api:
    def __init__(self, context: str | None, namespace: str | None, scratch: str) -> None:
        """The client writes keys that are in the kubeconfig to files in `scratch`."""
        self._configuration = client.Configuration()
        try:
            own_namespace = self._load(context, scratch)
        except Exception as error:  # A kubeconfig, and the programs that it names, fail in any way.
            problem = f"no Kubernetes cluster is configured here: {one_line(str(error))}"
            fix = "set KUBECONFIG, or correct context under kubernetes"
            raise UnavailableError(problem, fix, cause="kubernetes") from None
        self._configuration.retries = False
        self._configuration.connection_pool_maxsize = 16
        self.namespace = namespace or own_namespace or "default"
        self.address = str(self._configuration.host)
        self._client = client.ApiClient(self._configuration)

    def _load(self, context: str | None, scratch: str) -> str | None:
        """Returns the namespace that comes with the credentials."""
        files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        has_file = any(map(os.path.exists, files.split(os.pathsep)))
        if not has_file and not context and _OWN_NAMESPACE.exists():
            config.load_incluster_config(self._configuration)
            return _OWN_NAMESPACE.read_text().strip()
        config.load_kube_config(files, context, self._configuration, False, scratch)
        contexts, current = config.list_kube_config_contexts(files)
        chosen = next((each for each in contexts if each["name"] == context), current)
        return str(chosen["context"].get("namespace") or "")

    def create(self, kind: str, body: Object, **query: str) -> Object:
        return self._json("create a Job", "POST", self._path(kind), query, body)

    def list(self, kind: str, **query: str) -> Object:
        return self._json(f"list {kind}", "GET", self._path(kind), query)

    def delete_job(self, name: str) -> None:
        query = {"propagationPolicy": "Background"}
        try:
            self._json(f"delete the Job {name}", "DELETE", f"{self._path('jobs')}/{name}", query)
        except ApiError as error:
            if error.status != 404:
                raise

    def allows(self, verb: str, resource: str) -> bool:
        kind, _, subresource = resource.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "resource": kind}
        asked |= {"subresource": subresource, "group": "batch" if kind == "jobs" else ""}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = self._json(
            "reach Kubernetes", "POST", path, {}, {"spec": {"resourceAttributes": asked}}
        )
        return bool(review["status"]["allowed"])

    def watch(self, kind: str, since: str, **query: str) -> Iterator[Object]:
        """Yield the changes since that version of a list, for some minutes."""
        query |= {"watch": "1", "resourceVersion": since, "timeoutSeconds": str(_WATCH_SECONDS)}
        seconds = _WATCH_SECONDS + _ANSWER_SECONDS
        response = self._request(f"watch {kind}", "GET", self._path(kind), query, None, seconds)
        with closing(response), suppress(*_NETWORK_ERRORS, ValueError):
            yield from map(json.loads, response)

    def _path(self, kind: str) -> str:
        return f"{_PATHS[kind]}/namespaces/{self.namespace}/{kind}"

    def _json(self, what: str, method: str, path: str, query: Object, body: Any = None) -> Object:
        response = self._request(what, method, path, query, body, _ANSWER_SECONDS)
        try:
            return dict(json.loads(response.data))
        except (*_NETWORK_ERRORS, ValueError) as error:
            raise ApiError(what, f"{self.address} broke off its answer: {error}") from None

    def _request(
        self, what: str, method: str, path: str, query: Object, body: Any, seconds: float
    ) -> Any:
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        try:
            request = self._client.param_serialize(
                method,
                path,
                None,
                list(query.items()),
                headers,
                body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*request, (_ANSWER_SECONDS, seconds)).response
            if response.status < 300:
                return response
            said = response.data.decode(errors="replace")
        except (*_NETWORK_ERRORS, client.ApiException) as error:
            raise ApiError(what, f"{self.address} does not answer: {_root(error)}") from None
        with suppress(ValueError, KeyError, TypeError):
            said = json.loads(said)["message"]
        raise ApiError(what, said, response.status)

    def execute(self, pod: str, container: str, command: Sequence[str], *, tty: bool) -> Exec:
        # A client of its own, because `stream` alters the one that it is given.
        core = client.CoreV1Api(client.ApiClient(self._configuration))
        options = {"container": container, "command": list(command), "tty": tty, "stderr": not tty}
        try:
            opened = stream(
                core.connect_get_namespaced_pod_exec,
                *(pod, self.namespace),
                **options,
                stdin=True,
                stdout=True,
                _preload_content=False,
            )
        except client.ApiException as error:
            status = 403 if "403 Forbidden" in str(error.reason) else 0
            why = str(error.reason).partition(" -+-+- ")[0]
            raise ApiError(f"reach the pod {pod}", why, status) from None
        # The client's own reading keeps all output in memory.
        return Exec(opened.sock, pod)


def _root(error: BaseException) -> str:
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Exec:
    """A command that runs in a container. It may outlive this connection."""

    def __init__(self, connection: websocket.WebSocket, pod: str) -> None:
        self._connection = connection
        self._what = f"follow the pod {pod}"
        self.exit_code: int | None = None
        self.allow_silence(PATIENCE_SECONDS)

    def allow_silence(self, seconds: float | None) -> None:
        self._connection.settimeout(seconds)

    def send(self, data: bytes, channel: int = STDIN) -> None:
        try:
            self._connection.send_binary(bytes([channel]) + data)
        except _NETWORK_ERRORS as error:
            raise ApiError(self._what, _root(error)) from None

    def send_all(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self.send(chunk)
        self.send(bytes([STDIN]), CLOSE)

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield the output with its channels. Raises ApiError unless the command's end follows."""
        while self.exit_code is None:
            try:
                opcode, data = self._connection.recv_data()
            except (*_NETWORK_ERRORS, ValueError, AttributeError) as error:
                raise ApiError(self._what, _root(error)) from None
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                raise ApiError(self._what, "the connection was closed")
            if len(data) > 1 and data[0] == STATUS:
                self.exit_code = self._exit_code(json.loads(data[1:]))
            elif len(data) > 1 and data[0] in (STDOUT, STDERR):
                yield data[0], data[1:]

    def _exit_code(self, status: Object) -> int:
        if status.get("status") == "Success":
            return 0
        for cause in status.get("details", {}).get("causes", ()):
            if cause.get("reason") == "ExitCode":
                return int(cause["message"])
        raise ApiError(self._what, status.get("message", ""))

    def close(self) -> None:
        """Close it, from any thread."""
        with suppress(*_NETWORK_ERRORS, AttributeError):
            self._connection.abort()
            self._connection.shutdown()

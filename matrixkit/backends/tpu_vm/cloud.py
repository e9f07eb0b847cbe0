"""The Cloud TPU API for one zone, through Google's client, and its failures in users' terms."""

from __future__ import annotations

import math
import os
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import TpuVm
from matrixkit.model.text import one_line

# The name by which gcloud knows it.
_ENDPOINT = "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"
_CALL: dict[str, Any] = {"timeout": 30.0, "retry": None}
_NOT_FOUND, _CONFLICT, _EXHAUSTED = 404, 409, 429
_LOG_IN = "run 'gcloud auth application-default login', or set GOOGLE_APPLICATION_CREDENTIALS"
_FIXES = {
    401: _LOG_IN,
    403: "enable the Cloud TPU API in the project, and give your account the TPU Admin role",
    _EXHAUSTED: "ask for more quota, or choose another zone",
}
# The client's modules import each other, which goes wrong from several threads at once.
_importing = threading.Lock()


class ApiError(MachineError):
    def __init__(self, problem: str, status: int | None) -> None:
        """`status` is the HTTP status, or None if no answer came."""
        super().__init__(
            problem,
            _FIXES.get(status or 0),
            cause="capacity" if status == _EXHAUSTED else "cloud",
            transient=status is None or status >= 500 or status == _EXHAUSTED,
        )
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether it is certain that the call had no effect."""
        return self.status is not None and self.status < 500


class Zone:
    """The API's calls in one zone. A queued resource and its node have the same name."""

    def __init__(self, project: str, name: str) -> None:
        self.project = project
        self.name = name
        self._parent = f"projects/{project}/locations/{name}"
        self._client = _connect(_import_client())

    def create(
        self, name: str, wanted: TpuVm, labels: Mapping[str, str], metadata: Mapping[str, str]
    ) -> str | None:
        """Request a VM. Returns the operation, or None if an earlier try has got through."""
        node: dict[str, Any] = {
            "accelerator_type": wanted.type,
            "runtime_version": wanted.version,
            "labels": labels,
            "metadata": metadata,
            "network_config": {
                "network": wanted.network,
                "subnetwork": wanted.subnetwork,
                "enable_external_ips": not wanted.internal_ips,
            },
        }
        resource: dict[str, Any] = {
            "tpu": {"node_spec": [{"parent": self._parent, "node_id": name, "node": node}]},
            "queueing_policy": {"valid_until_duration": timedelta(seconds=math.ceil(wanted.wait))},
        }
        if wanted.spot:
            resource["spot"] = {}
        if wanted.reserved:
            resource["guaranteed"] = {}
            node["scheduling_config"] = {"reserved": True}
        # The same for every try, so that a repeated request makes no second VM.
        request_id = uuid.UUID(bytes=uuid.uuid5(uuid.NAMESPACE_URL, name).bytes, version=4)
        request = {
            "parent": self._parent,
            "queued_resource_id": name,
            "queued_resource": resource,
            "request_id": str(request_id),
        }
        with self._calling(f"request a {wanted.type}", ignore=_CONFLICT):
            return str(self._client.create_queued_resource(request, **_CALL).operation.name)
        return None

    def failure_of(self, operation: str) -> str | None:
        with self._calling("look at the request", ignore=_NOT_FOUND):
            return one_line(self._client.get_operation({"name": operation}, **_CALL).error.message)
        return None

    def resource(self, name: str) -> Any:
        """Get the queued resource, or None if it does not exist."""
        with self._calling(f"look at {name}", ignore=_NOT_FOUND):
            return self._client.get_queued_resource(name=self._resource_path(name), **_CALL)

    def resources(self) -> list[Any]:
        with self._calling("list the queued resources"):
            return list(self._client.list_queued_resources(parent=self._parent, **_CALL))

    def node(self, name: str) -> Any:
        """Get the node, or None if it does not exist."""
        with self._calling(f"look at {name}", ignore=_NOT_FOUND):
            return self._client.get_node(name=self._node_path(name), **_CALL)

    def host_keys(self, name: str) -> list[dict[str, str]]:
        """List the keys that each worker has published so far, by algorithm."""
        request = {"name": self._node_path(name), "query_path": "hostkeys/"}
        with self._calling(f"read the host keys of {name}", ignore=_NOT_FOUND):
            workers = self._client.get_guest_attributes(request, **_CALL).guest_attributes
            return [{key.key: key.value for key in each.query_value.items} for each in workers]
        return []

    def label(self, name: str, labels: Mapping[str, str]) -> None:
        node = {"name": self._node_path(name), "labels": labels}
        with self._calling(f"label {name}"):
            self._client.update_node({"node": node, "update_mask": {"paths": ["labels"]}}, **_CALL)

    def delete(self, name: str) -> None:
        """Begin to delete the queued resource with its node."""
        request = {"name": self._resource_path(name), "force": True}
        with self._calling(f"delete {name}", ignore=_NOT_FOUND):
            operation = self._client.delete_queued_resource(request, **_CALL).operation
            if failure := operation.error.message:
                raise ApiError(f"cannot delete {name} in {self.name}: {one_line(failure)}", 500)

    def _resource_path(self, name: str) -> str:
        return f"{self._parent}/queuedResources/{name}"

    def _node_path(self, name: str) -> str:
        return f"{self._parent}/nodes/{name}"

    @contextmanager
    def _calling(self, what: str, ignore: int | None = None) -> Iterator[None]:
        """Turn the client's errors into ApiError. The status `ignore` just ends the block."""
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.protobuf.json_format import ParseError

        problem = f"cannot {what} in {self.name}"
        try:
            yield
        except GoogleAPICallError as error:
            status = int(error.code) if error.code else None
            if status is None or status != ignore:
                # The client puts the method and the URL first.
                message = str(error.message).split(": ", 1)[-1]
                raise ApiError(f"{problem}: {one_line(message)}", status) from None
        except (OSError, TransportError, ParseError) as error:
            raise ApiError(f"{problem}: no answer: {one_line(str(error))}", None) from None
        except GoogleAuthError as error:
            status = None if error.retryable else 401
            raise ApiError(f"{problem}: {one_line(str(error))}", status) from None


def resource_state(resource: Any) -> str:
    return _name(resource.state.state)


def node_state(node: Any) -> str:
    return _name(node.state)


def _name(state: Any) -> str:
    # One that is newer than the client comes as a number.
    return str(getattr(state, "name", state))


def _import_client() -> Any:
    try:
        with _importing, warnings.catch_warnings():
            # About the end of life of this Python, on every import.
            warnings.simplefilter("ignore", FutureWarning)
            from google.cloud import tpu_v2
    except ImportError:
        raise UnavailableError(
            "tpu_vm needs Google's client, google-cloud-tpu, which is not installed",
            "pip install 'google-cloud-tpu>=1.28'",
            cause="cloud",
        ) from None
    return tpu_v2


def _connect(tpu: Any) -> Any:
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import GoogleAuthError

    endpoint = os.environ.get(_ENDPOINT, "").rstrip("/")
    # No token is ever sent in the clear, so none is looked for either.
    plain = endpoint.startswith("http://")
    try:
        # Not gRPC, whose threads do not survive the forks of a run.
        return tpu.TpuClient(
            transport="rest",
            credentials=AnonymousCredentials() if plain else None,
            client_options={"api_endpoint": endpoint} if endpoint else None,
        )
    except GoogleAuthError as error:
        raise UnavailableError(
            f"there are no Google Cloud credentials: {one_line(str(error))}", _LOG_IN, cause="cloud"
        ) from None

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
        """Without a status, no answer came."""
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
    """Resources are named by their ids. A queued resource and its node share one."""

    def __init__(self, project: str, name: str) -> None:
        self.project, self.name = project, name
        self._parent = f"projects/{project}/locations/{name}"
        self._tpu = _library()
        self._client = _connect(self._tpu)

    def create(
        self, name: str, wanted: TpuVm, labels: Mapping[str, str], metadata: Mapping[str, str]
    ) -> str | None:
        """Returns the operation, unless an earlier try has got through."""
        node = {
            "accelerator_type": wanted.type,
            "runtime_version": wanted.version,
            "labels": labels,
            "metadata": metadata,
            "network_config": {
                "network": wanted.network,
                "subnetwork": wanted.subnetwork,
                "enable_external_ips": not wanted.internal_ips,
            },
            **({"scheduling_config": {"reserved": True}} if wanted.reserved else {}),
        }
        resource = {
            "tpu": {"node_spec": [{"parent": self._parent, "node_id": name, "node": node}]},
            "queueing_policy": {"valid_until_duration": timedelta(seconds=math.ceil(wanted.wait))},
            **({"spot": {}} if wanted.spot else {"guaranteed": {}} if wanted.reserved else {}),
        }
        request = {
            "parent": self._parent,
            "queued_resource_id": name,
            "queued_resource": resource,
            "request_id": str(
                uuid.UUID(bytes=uuid.uuid5(uuid.NAMESPACE_URL, name).bytes, version=4)
            ),
        }
        with self._doing(f"request a {wanted.type}", unless=_CONFLICT):
            return str(self._client.create_queued_resource(request, **_CALL).operation.name)
        return None

    def failure_of(self, operation: str) -> str | None:
        with self._doing("look at the request", unless=_NOT_FOUND):
            return one_line(self._client.get_operation({"name": operation}, **_CALL).error.message)
        return None

    def resource(self, name: str) -> Any:
        """None if it does not exist."""
        with self._doing(f"look at {name}", unless=_NOT_FOUND):
            return self._client.get_queued_resource(name=self._resource(name), **_CALL)

    def resources(self) -> list[Any]:
        with self._doing("list the queued resources"):
            return list(self._client.list_queued_resources(parent=self._parent, **_CALL))

    def node(self, name: str) -> Any:
        """None if it does not exist."""
        with self._doing(f"look at {name}", unless=_NOT_FOUND):
            return self._client.get_node(name=self._node(name), **_CALL)

    def host_keys(self, name: str) -> list[dict[str, str]]:
        """For each worker, the keys that it has published so far, by algorithm."""
        request = {"name": self._node(name), "query_path": "hostkeys/"}
        with self._doing(f"read the host keys of {name}", unless=_NOT_FOUND):
            workers = self._client.get_guest_attributes(request, **_CALL).guest_attributes
            return [{key.key: key.value for key in each.query_value.items} for each in workers]
        return []

    def label(self, name: str, labels: Mapping[str, str]) -> None:
        node = {"name": self._node(name), "labels": labels}
        with self._doing(f"label {name}"):
            self._client.update_node({"node": node, "update_mask": {"paths": ["labels"]}}, **_CALL)

    def delete(self, name: str) -> None:
        """Begin to delete the queued resource with its node."""
        request = {"name": self._resource(name), "force": True}
        with self._doing(f"delete {name}", unless=_NOT_FOUND):
            operation = self._client.delete_queued_resource(request, **_CALL).operation
            if failure := operation.error.message:
                raise ApiError(f"cannot delete {name} in {self.name}: {one_line(failure)}", 500)

    def _resource(self, name: str) -> str:
        return f"{self._parent}/queuedResources/{name}"

    def _node(self, name: str) -> str:
        return f"{self._parent}/nodes/{name}"

    @contextmanager
    def _doing(self, what: str, unless: int | None = None) -> Iterator[None]:
        """An answer with the status `unless` just ends the block."""
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.protobuf.json_format import ParseError

        problem = f"cannot {what} in {self.name}"
        try:
            yield
        except GoogleAPICallError as error:
            if (status := error.code) is None or status != unless:
                # The client puts the method and the URL first.
                said = str(error.message).split(": ", 1)[-1]
                raise ApiError(f"{problem}: {one_line(said)}", status and int(status)) from None
        except (OSError, TransportError, ParseError) as error:
            raise ApiError(f"{problem}: no answer: {one_line(str(error))}", None) from None
        except GoogleAuthError as error:
            status = None if error.retryable else 401
            raise ApiError(f"{problem}: {one_line(str(error))}", status) from None


def state_of(resource: Any) -> str:
    return _name(resource.state.state)


def node_state(node: Any) -> str:
    return _name(node.state)


def _name(state: Any) -> str:
    # One that is newer than the client comes as a number.
    return str(getattr(state, "name", state))


def _library() -> Any:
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

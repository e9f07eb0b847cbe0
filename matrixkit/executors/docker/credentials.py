"""What `docker login` has stored, for only the registries that are needed.

Left to itself, docker-py runs every credential program before a build, and stops if one fails.
The module that reads the credentials is not in its documentation, so without it the functions
here return None, and docker-py is left to itself.
"""

from __future__ import annotations

import base64
import importlib
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException

from matrixkit.executors.docker.engine import Engine
from matrixkit.model.text import one_line

Login = dict[str, Any]
_HUB = "docker.io"
# The name under which an engine looks for Docker Hub's login.
_HUB_KEY = "https://index.docker.io/v1/"
_CHANGED_API = (ImportError, AttributeError, TypeError)


def registry_of(reference: str) -> str:
    first, slash, _ = reference.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return first if is_host and first != "index.docker.io" else _HUB


def login_for(engine: Engine, reference: str) -> Login | None:
    """Find the login for an image's registry. It is empty for an anonymous pull."""
    try:
        return _login(engine, _stored(), registry_of(reference))
    except _CHANGED_API:
        return None


def for_build(engine: Engine, references: Iterable[str]) -> dict[str, Login] | None:
    try:
        stored = _stored()
        # Those that are in the file itself need no program, and a base's ONBUILD may need them.
        logins = {registry: login for registry, login in stored.auths.items() if login}
        for registry in sorted(set(map(registry_of, references))):
            if login := _login(engine, stored, registry):
                logins[_HUB_KEY if registry == _HUB else registry] = login
    except _CHANGED_API:
        return None
    return logins


def use_for_builds(api: docker.APIClient, logins: dict[str, Login]) -> None:
    """Make this client send `logins`, and look for no others."""
    with tempfile.TemporaryDirectory() as folder:
        # With no entry at all, docker-py would read the user's file again.
        placeholder = Path(folder, "config.json")
        placeholder.write_text(json.dumps({"auths": {"none.invalid": {}}}))
        api.reload_config(str(placeholder))

    def add_logins(request: Any) -> Any:
        encoded = base64.urlsafe_b64encode(json.dumps(logins).encode())
        request.headers["X-Registry-Config"] = encoded.decode()
        return request

    api.auth = add_logins


def _stored() -> Any:
    return importlib.import_module("docker.auth").load_config()


def _login(engine: Engine, stored: Any, registry: str) -> Login:
    try:
        return dict(stored.resolve_authconfig(registry) or {})
    except (DockerException, OSError, ValueError, KeyError) as error:
        program = f"docker-credential-{stored.get_credential_store(registry)}"
        why = one_line(str(error.__cause__ or error))
        engine.note(f"warning: {program} failed, so {registry} is asked without a login: {why}")
        return {}

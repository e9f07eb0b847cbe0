"""Base images: pulling and building them, and what the engine and the registry know of them."""

from __future__ import annotations

import re
from datetime import datetime

from docker.errors import APIError

from matrixkit.executors.docker import credentials
from matrixkit.executors.docker.building import build
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.pulling import is_pulled_tag, pull, repository_of
from matrixkit.executors.protocol import Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

__all__ = ["as_base", "build", "pull", "registry_digest", "timestamp"]


def as_base(engine: Engine, image: str, reference: str) -> Snapshot:
    if (about := engine.image(image)) is None:
        return Snapshot(image)
    name, _, wanted = reference.partition("@")
    repository = repository_of(name)
    # One image may have come from several repositories, and under several digests.
    # Podman files the images that it builds or loads under localhost/.
    digests = (each for each in about.get("RepoDigests") or () if not each.startswith("localhost/"))
    pullable = max(
        digests,
        key=lambda each: (each.partition("@")[0] == repository, each.partition("@")[2] == wanted),
        default=None,
    )
    return Snapshot(about["Id"], created=timestamp(about.get("Created") or ""), pullable=pullable)


def timestamp(written: str) -> float:
    """The engine's times have more digits than Python 3.10 reads."""
    if not (parts := re.fullmatch(r"(.*?)(\.\d+)?(Z|[+-]\d\d:\d\d)", written)):
        return 0.0
    moment = datetime.fromisoformat(parts[1] + parts[3].replace("Z", "+00:00"))
    return max(0.0, moment.timestamp() + float(parts[2] or 0))


def registry_digest(engine: Engine, reference: str, *, may_be_local: bool) -> str | None:
    """What the tag stands for in its registry now. None for an image that only this engine has."""
    with engine.doing(f"look up {reference}"):
        try:
            login = credentials.for_pull(engine, reference)
            found = engine.api.inspect_distribution(reference, auth_config=login)
            return str(found["Descriptor"]["digest"])
        except APIError as error:
            failure = str(error.explanation or error)
    local = engine.image(reference) if may_be_local else None
    # The containerd store gives RepoDigests even to images that no registry knows.
    unknown_there = re.search(r"denied|not found|unknown|unauthorized", failure, re.IGNORECASE)
    in_containerd = engine.has_containerd_store
    if local and (not is_pulled_tag(reference, local) or (in_containerd and unknown_there)):
        return None
    if engine.podman_version:
        raise MachineError(
            f"cannot look up {reference}: Podman's API has no way to ask a registry about a tag",
            "use a Docker engine for this, or write the digest after the tag, as @sha256:...",
            cause="pull",
        )
    raise MachineError(
        f"cannot look up {reference}: {one_line(failure)}",
        "check the name, the network and 'docker login'",
        cause="pull",
    )

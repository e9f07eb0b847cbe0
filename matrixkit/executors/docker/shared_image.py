"""The form in which an image travels: with labels that say what it is, and none about its machine.

Labels are inherited, and anyone can move a tag. So they count only on an image whose layers,
platform and settings still give the fingerprint that is among them.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from docker.errors import APIError

from matrixkit.executors.docker.container import remove_or_warn
from matrixkit.executors.docker.engine import LABEL, Engine, full_id, removed_meanwhile
from matrixkit.executors.docker.images import content_key
from matrixkit.executors.docker.snapshots import OWNER, label_changes
from matrixkit.model.errors import MachineError

Image = dict[str, Any]
SHARED = "shared"
# A local repository. Its tags are the names that builds have in the registry.
SHARED_BUILDS = "matrixkit-shared-build"
PRIVATE_TAG_PREFIX = "pushing-"
_PREFIX = f"{LABEL}.{SHARED}."
_CONTAINER_NAME = f"{LABEL}-labels-"


class Description(msgspec.Struct, frozen=True, kw_only=True):
    # The tag under which other machines look for it.
    name: str
    # The tag that names these very layers.
    exact_name: str
    # How many layers the original has. Labelling it may have added one.
    layers: int
    # As in the original's `Snapshot`.
    key: str
    created: float
    # How long each step from the base on took, with commas between.
    steps: str
    fresh_id: str
    fingerprint: str = ""

    @property
    def seconds(self) -> list[float]:
        return [float(each) for each in self.steps.split(",") if each]

    @property
    def labels(self) -> dict[str, str]:
        return {_PREFIX + name: str(value) for name, value in msgspec.structs.asdict(self).items()}


def labels_of(image: Image) -> dict[str, str]:
    return dict(image["Config"].get("Labels") or {})


def layers_of(image: Image) -> list[str]:
    return list(image["RootFS"].get("Layers") or ())


def inherited_description(image: Image) -> Description | None:
    """Read the labels, which may be about an image that this one was built on."""
    labels = labels_of(image).items()
    fields = {name.removeprefix(_PREFIX): text for name, text in labels if name.startswith(_PREFIX)}
    try:
        description = msgspec.convert(fields, Description, strict=False)
        _ = description.seconds
    except (msgspec.ValidationError, ValueError):
        return None
    return description


def description_of(image: Image) -> Description | None:
    description = inherited_description(image)
    return description if description and description.fingerprint == _fingerprint(image) else None


def original_layers(image: Image) -> list[str]:
    description = description_of(image)
    return layers_of(image)[: description.layers if description else None]


def _fingerprint(image: Image) -> str:
    labels = {name: text for name, text in labels_of(image).items() if not _is_ours(name)}
    return content_key({**image, "Config": {**image["Config"], "Labels": labels}})


def _is_ours(label: str) -> bool:
    return label.partition(".")[0] == LABEL


def make_shared(engine: Engine, image: Image, description: Description, reference: str) -> str:
    """Make the image that is pushed in place of this one, and return its id."""
    # A label cannot be removed. The project's holds a path and the machine's name.
    labels = {name: "" for name in labels_of(image) if _is_ours(name)}
    labels |= {LABEL: SHARED, OWNER: ""}
    fingerprint = _fingerprint(image)
    with idle_container(engine, image, labels) as container:
        # An engine may add to the settings as it commits. The first try shows what it adds.
        for _ in range(2):
            described = msgspec.structs.replace(description, fingerprint=fingerprint)
            made = commit(engine, container, image, reference, labels | described.labels)
            if description_of(made):
                return str(made["Id"])
            fingerprint = _fingerprint(made)
            with engine.doing("remove an image"):
                engine.api.remove_image(reference, noprune=True)
    raise MachineError("the engine changes an image each time that it saves it", cause="daemon")


@contextmanager
def idle_container(engine: Engine, image: Image, labels: Mapping[str, str]) -> Iterator[str]:
    """Create a container that is never started, to commit the image with other labels."""
    config = image["Config"]
    has_command = config.get("Cmd") or config.get("Entrypoint")
    # The snapshot of a step with devices has their UUIDs.
    is_snapshot = labels_of(image).get(LABEL) == "snapshot"
    # Older engines copy a container's labels into the image, so here the name has the owner.
    name = f"{_CONTAINER_NAME}{secrets.token_hex(4)}-{engine.owner.encode().hex()}"
    with engine.doing("create a container"):
        container = engine.api.create_container(
            image["Id"],
            command=None if has_command else ["sh"],
            environment={"NVIDIA_VISIBLE_DEVICES": "void"} if is_snapshot else None,
            labels=dict(labels),
            name=name,
            use_config_proxy=False,
        )["Id"]
    try:
        yield container
    finally:
        remove_or_warn(engine, container)


def owner_of(container: Mapping[str, Any]) -> str:
    """Find the owner of a container of ours, as the engine lists it."""
    for name in container.get("Names") or ():
        if name.startswith(f"/{_CONTAINER_NAME}"):
            return bytes.fromhex(name.rpartition("-")[2]).decode()
    return str(container["Labels"][OWNER])


def commit(
    engine: Engine, container: str, image: Image, reference: str, labels: dict[str, str]
) -> Image:
    # A container has neither of these, and a Dockerfile that starts from the image needs them.
    conf = {name: image["Config"].get(name) for name in ("OnBuild", "Shell")}
    changes = label_changes(labels) if engine.podman_version else None
    repository, _, tag = reference.rpartition(":")
    with engine.doing("label an image"):
        try:
            made = engine.api.commit(
                container, repository, tag, changes=changes, conf={**conf, "Labels": labels}
            )
            return dict(engine.api.inspect_image(full_id(made["Id"])))
        except APIError as error:
            if "no such image" not in str(error).lower():
                raise
    raise removed_meanwhile()

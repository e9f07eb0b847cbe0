"""Snapshots as images of the engine."""

from __future__ import annotations

import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound

from matrixkit.agent.identity import machine_name
from matrixkit.executors.docker.engine import ENGINE_ERRORS, LABEL, Engine, full_id
from matrixkit.executors.docker.images import last_tagged
from matrixkit.executors.host import trees
from matrixkit.executors.protocol import Slot, Snapshot, SnapshotStore, Stored

_log = logging.getLogger(__name__)
REPOSITORY = "matrixkit-snapshot"
OWNER = f"{LABEL}.owner"
PROJECT, PARENT, _SECONDS = (f"{LABEL}.{name}" for name in ("project", "parent", "seconds"))
# On a snapshot from the registry: the image that was pulled, of which it is a copy with our labels.
PULLED = f"{LABEL}.pulled"
_BASE_CREATED = f"{LABEL}.base-created"
# Where the engine keeps no time of tagging, a second tag holds the time of the last use.
_USE_TAG = re.compile(r".*-used-(\d+)")
_USE_RENEWED_SECONDS = 60


class SnapshotImages(SnapshotStore):
    def __init__(self, engine: Engine, root: Path) -> None:
        self._engine = engine
        self.project = f"{machine_name()} {os.fsencode(root).decode(errors='replace')}"
        self._touched: dict[str, float] = {}

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        tag = parent.child_key(key)
        image = self._engine.image(f"{REPOSITORY}:{tag}")
        if image is None:
            return None
        labels = image["Config"].get("Labels") or {}
        # A parent that was built again keeps its key, and outdates what was built on it.
        if labels.get(PARENT) != parent.id:
            return None
        return snapshot_on(parent, image["Id"], tag, labels)

    def labels(self, parent: Snapshot, seconds: float) -> dict[str, str]:
        return {
            LABEL: "snapshot",
            # Or a container that someone starts from this image would look like a dead run's.
            OWNER: "",
            PROJECT: self.project,
            PARENT: parent.id,
            _SECONDS: f"{seconds:.3f}",
            _BASE_CREATED: str(parent.created),
            # Or it would inherit its parent's.
            PULLED: "",
        }

    def commit(self, container_id: str, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        tag = parent.child_key(key)
        labels = self.labels(parent, seconds)
        with self._engine.doing("save a snapshot"):
            conf = {"Labels": labels, "Cmd": ["sh"]}
            changes = None
            if self._engine.podman_version:
                changes = ['CMD ["sh"]', *label_changes(labels)]
            image = self._engine.api.commit(
                container_id, REPOSITORY, tag, changes=changes, conf=conf
            )
        _log.debug("snapshot %s:%s saved on %s", REPOSITORY, tag, parent.id)
        return snapshot_on(parent, full_id(image["Id"]), tag, labels)

    def touch(self, snapshot: Snapshot) -> None:
        """Mark it as used. The engine keeps the time, which so lasts when CI wipes the checkout."""
        with suppress(*ENGINE_ERRORS):
            if self._engine.has_containerd_store or self._engine.podman_version:
                self._renew_use_tag(snapshot)
            else:
                # Tagging again sets LastTagTime.
                self._engine.api.tag(snapshot.id, REPOSITORY, snapshot.key)

    def _renew_use_tag(self, snapshot: Snapshot) -> None:
        now = time.time()
        if now - self._touched.get(snapshot.id, 0) < _USE_RENEWED_SECONDS:
            return
        self._touched[snapshot.id] = now
        earlier = _use_tags(self._engine.api.inspect_image(snapshot.id))
        tag = f"{snapshot.key}-used-{now * 1000:.0f}"
        self._engine.api.tag(snapshot.id, REPOSITORY, tag)
        for name in earlier:
            self._engine.api.remove_image(name, noprune=True)

    def entries(self) -> list[Stored]:
        with self._engine.doing("list snapshots"):
            ours = (each for each in self._all() if each["Labels"][PROJECT] == self.project)
            return [Stored(i["Id"], i["Labels"][PARENT], self._last_used(i)) for i in ours]

    def abandoned(self) -> list[Stored]:
        found = []
        with self._engine.doing("list snapshots"):
            for image in self._all():
                if is_abandoned(image["Labels"][PROJECT]):
                    found.append(Stored(image["Id"], image["Labels"][PARENT], image["Created"]))
        return found

    def remove(self, snapshot_id: str) -> bool:
        """Remove it, unless a container or another project's snapshot needs it."""
        with self._engine.doing("remove a snapshot"):
            api = self._engine.api
            use_tags: dict[str, float] = {}
            try:
                image = api.inspect_image(snapshot_id)
                # The engine removes no image that has two tags.
                use_tags = _use_tags(image)
                for name in use_tags:
                    api.remove_image(name, noprune=True)
                api.remove_image(snapshot_id, noprune=True)
            except NotFound:
                return self._engine.image(snapshot_id) is None
            except APIError:
                for name in use_tags:
                    with suppress(APIError):
                        api.tag(snapshot_id, REPOSITORY, name.rpartition(":")[2])
                return False
            if pulled := (image["Config"].get("Labels") or {}).get(PULLED):
                # Another project may have its own copy of it.
                with suppress(APIError):
                    api.remove_image(pulled, noprune=True)
        return True

    def _all(self) -> list[dict[str, Any]]:
        images = self._engine.api.images(all=True, filters={"label": f"{LABEL}=snapshot"})
        # Labels are inherited, so an image that someone built on a snapshot has them too.
        return [
            image
            for image in images
            if full_id(image.get("ParentId") or "")
            in ("", image["Labels"].get(PARENT), image["Labels"].get(PULLED))
            and all(map(_is_our_tag, image["RepoTags"] or ()))
        ]

    def _last_used(self, image: dict[str, Any]) -> float:
        if use_tags := _use_tags(image):
            return max(use_tags.values())
        return last_tagged(self._engine, image["Id"], float(image["Created"]))


def snapshot_on(parent: Snapshot, image_id: str, key: str, labels: dict[str, str]) -> Snapshot:
    seconds = float(labels[_SECONDS])
    created = float(labels.get(_BASE_CREATED, parent.created))
    return Snapshot(image_id, parent.id, seconds, created, key=key, built_on=parent)


def is_abandoned(project: str) -> bool:
    """Whether this label names a checkout on this machine that no longer exists."""
    machine, _, root = project.partition(" ")
    return machine == machine_name() and trees.is_missing(root)


def label_changes(labels: dict[str, str]) -> list[str]:
    """Spell labels for Podman before 4.9.3, which unquotes nothing and splits at line ends."""
    lines = (f'LABEL {name}="{value}"' for name, value in labels.items())
    return [line.replace("\n", " ") for line in lines]


def _is_our_tag(tag: str) -> bool:
    # Podman puts a registry's name first.
    short = tag.removeprefix("docker.io/library/").removeprefix("localhost/")
    return short.startswith((f"{REPOSITORY}:", "<none>"))


def _use_tags(image: dict[str, Any]) -> dict[str, float]:
    """Return the image's tags that hold a time of use, each with that time."""
    found = [_USE_TAG.fullmatch(tag) for tag in image.get("RepoTags") or () if _is_our_tag(tag)]
    return {tag[0]: int(tag[1]) / 1000 for tag in found if tag}

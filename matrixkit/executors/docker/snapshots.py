"""Snapshots as images of the engine."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError, ImageNotFound

from matrixkit.agent.identity import machine_name
from matrixkit.executors.docker.engine import ENGINE_ERRORS, LABEL, Engine
from matrixkit.executors.docker.images import timestamp
from matrixkit.executors.protocol import Snapshot, Stored
from matrixkit.model.text import digest

REPOSITORY = "matrixkit-snapshot"
OWNER = f"{LABEL}.owner"
_PROJECT, _PARENT, _SECONDS = (f"{LABEL}.{name}" for name in ("project", "parent", "seconds"))


class SnapshotImages:
    def __init__(self, engine: Engine, root: Path) -> None:
        self._engine = engine
        self._project = f"{machine_name()} {os.fsencode(root).decode(errors='replace')}"
        self._tags: dict[str, str] = {}

    def find(self, key: str, parent: Snapshot) -> Snapshot | None:
        # The parent's id is part of the name, so rebuilding a step outdates all that follow it.
        tag = digest(key, parent.id)
        if (image := self._engine.image(f"{REPOSITORY}:{tag}")) is None:
            return None
        self._tags[image["Id"]] = tag
        return Snapshot(image["Id"], parent.id, float(image["Config"]["Labels"][_SECONDS]))

    def commit(self, container_id: str, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        tag = digest(key, parent.id)
        labels = {
            LABEL: "snapshot",
            # Or a container that someone starts from this image would look like a dead run's.
            OWNER: "",
            _PROJECT: self._project,
            _PARENT: parent.id,
            _SECONDS: f"{seconds:.3f}",
        }
        with self._engine.doing("save a snapshot"):
            image = self._engine.api.commit(
                container_id, REPOSITORY, tag, conf={"Labels": labels, "Cmd": ["sh"]}
            )
        self._tags[image["Id"]] = tag
        return Snapshot(image["Id"], parent.id, seconds)

    def touch(self, snapshot: Snapshot) -> None:
        # Tagging again sets LastTagTime, which lasts when CI wipes the checkout.
        with suppress(*ENGINE_ERRORS):
            self._engine.api.tag(snapshot.id, REPOSITORY, self._tags[snapshot.id])

    def stored(self) -> list[Stored]:
        with self._engine.doing("list snapshots"):
            ours = (each for each in self._all() if each["Labels"][_PROJECT] == self._project)
            return [Stored(i["Id"], i["Labels"][_PARENT], self._last_used(i)) for i in ours]

    def abandoned(self) -> list[Stored]:
        """Snapshots of checkouts on this machine that no longer exist."""
        found = []
        with self._engine.doing("list snapshots"):
            for image in self._all():
                machine, _, root = image["Labels"][_PROJECT].partition(" ")
                if machine == machine_name() and _is_gone(root):
                    found.append(Stored(image["Id"], image["Labels"][_PARENT], image["Created"]))
        return found

    def remove(self, snapshot_id: str) -> bool:
        """The engine refuses while a container, or another project's snapshot, needs it."""
        with self._engine.doing("remove a snapshot"):
            try:
                self._engine.api.remove_image(snapshot_id, noprune=True)
            except ImageNotFound:
                return True
            except APIError:
                return False
        return True

    def _all(self) -> list[dict[str, Any]]:
        images = self._engine.api.images(all=True, filters={"label": f"{LABEL}=snapshot"})
        # Labels are inherited, so an image that someone built on a snapshot has them too.
        return [
            image
            for image in images
            if image.get("ParentId") in ("", None, image["Labels"].get(_PARENT))
            and all(tag.startswith((f"{REPOSITORY}:", "<none>")) for tag in image["RepoTags"] or ())
        ]

    def _last_used(self, image: dict[str, Any]) -> float:
        with suppress(KeyError, ValueError):
            written = (self._engine.image(image["Id"]) or {})["Metadata"]["LastTagTime"]
            return max(float(image["Created"]), timestamp(written))
        return float(image["Created"])


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return False
